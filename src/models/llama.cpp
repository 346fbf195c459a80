// RMS norms, RoPE and a gated MLP or experts: Llama, Mistral, Qwen2, Qwen3, their mixtures, Phi-3 and Phi-4.
#include "base/error.h"
#include "models/families.h"

namespace quire {
namespace {

std::unique_ptr<FeedForward> load_mlp(Loader& loader, const std::string& block, int layer, const LlamaTraits& traits) {
  const std::vector<bool>& sparse = loader.checkpoint().config().experts.layers;
  if (sparse.empty() || !sparse[layer]) return std::make_unique<Mlp>(loader, block + ".mlp");
  return std::make_unique<Experts>(loader, fmt::format("{}.{}", block, traits.experts_module), traits.experts);
}

}  // namespace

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
                 .mlp = load_mlp(loader, name, layer, traits)};
  });
}

}  // namespace quire
