// RMS norms, RoPE and a gated MLP: Llama, Mistral, Qwen2, Qwen3, Phi-3 and Phi-4.
#include "base/error.h"
#include "models/families.h"

namespace quire {

std::unique_ptr<Model> load_llama(Loader& loader, const LlamaTraits& traits) {
  NormTraits last_norm = traits.norm;
  last_norm.weight.gain *= traits.logit_gain;
  Ends ends{.embedding = {loader, "model.embed_tokens", traits.embedding_gain},
            .norm = {loader, "model.norm", last_norm},
            .head = Linear::head(loader, "lm_head", "model.embed_tokens")};
  return make_decoder(loader, std::move(ends), [&](AttentionGroup& group, int layer) {
    const std::string name = fmt::format("model.layers.{}", layer);
    return Block{.attention_norm = {loader, name + ".input_layernorm", traits.norm},
                 .attention = {loader, name + ".self_attn", group, traits.attention},
                 .mlp_norm = {loader, name + ".post_attention_layernorm", traits.norm},
                 .mlp = std::make_unique<Mlp>(loader, name + ".mlp")};
  });
}

}  // namespace quire
