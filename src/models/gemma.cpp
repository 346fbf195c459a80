// Gemma 2 and Gemma 3: a norm on each side of attention and of the MLP, whose weights are stored less one.
#include "base/error.h"
#include "models/families.h"

namespace quire {

std::unique_ptr<Model> load_gemma(Loader& loader) {
  const ModelConfig& config = loader.checkpoint().config();
  loader.backend().require(Feature::delta_norm);
  if (loader.precision().dtype == DType::f16) {
    fail("the activations of a {} can exceed the range of float16: pass --dtype bfloat16", config.architecture);
  }
  for (const char* images : {"vision_tower.", "multi_modal_projector."}) {
    loader.skip(images);
    loader.skip(fmt::format("model.{}", images));
  }
  const std::string root =
      loader.find_prefix({"model.", "language_model.model.", "model.language_model."}, "norm.weight");
  const std::string head = loader.find_prefix({"", "language_model."}, "lm_head.weight") + "lm_head";

  constexpr NormTraits kNorm{.weight = {.offset = 1}};
  const AttentionTraits attention{.qk_norm = config.family == Family::gemma3, .norm_offset = 1};
  Ends ends{.embedding = {loader, root + "embed_tokens", config.embedding_multiplier},
            .norm = {loader, root + "norm", kNorm},
            .head = Linear::head(loader, head, root + "embed_tokens")};
  return make_decoder(loader, std::move(ends), [&](AttentionGroup& group, int layer) {
    const std::string name = fmt::format("{}layers.{}", root, layer);
    return Block{.attention_norm = {loader, name + ".input_layernorm", kNorm},
                 .attention = {loader, name + ".self_attn", group, attention},
                 .after_attention = load_delta_norm(loader, name + ".post_attention_layernorm", kNorm.weight),
                 .mlp_norm = {loader, name + ".pre_feedforward_layernorm", kNorm},
                 .mlp = std::make_unique<Mlp>(loader, name + ".mlp"),
                 .after_mlp = load_delta_norm(loader, name + ".post_feedforward_layernorm", kNorm.weight)};
  });
}

}  // namespace quire
