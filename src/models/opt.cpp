// OPT: LayerNorm, learned positions and an MLP without a gate.
#include "base/error.h"
#include "models/families.h"

namespace quire {

std::unique_ptr<Model> load_opt(Loader& loader) {
  const std::string root = loader.find_prefix({"model.decoder.", "decoder."}, "embed_tokens.weight");
  loader.skip(root + "version");  // of fairseq, in checkpoints that were converted from it
  constexpr NormTraits kNorm{.layer_norm = true};
  constexpr int kFirstPosition = 2;
  Ends ends{
      .embedding =
          Embedding(loader, root + "embed_tokens").with_positions(loader, root + "embed_positions", kFirstPosition),
      .norm = {loader, root + "final_layer_norm", kNorm},
      .head = Linear::head(loader, "lm_head", root + "embed_tokens")};
  return make_decoder(loader, std::move(ends), [&](AttentionGroup& group, int layer) {
    const std::string name = fmt::format("{}layers.{}", root, layer);
    return Block{.attention_norm = {loader, name + ".self_attn_layer_norm", kNorm},
                 .attention = {loader, name + ".self_attn", group, {.out_name = "out_proj"}},
                 .mlp_norm = {loader, name + ".final_layer_norm", kNorm},
                 .mlp = std::make_unique<Mlp>(loader, name, MlpNames{.gate = "", .up = "fc1", .down = "fc2"})};
  });
}

}  // namespace quire
