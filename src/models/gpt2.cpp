// GPT-2: LayerNorm, learned positions, an MLP without a gate, and matrices that are stored transposed.
#include "base/error.h"
#include "models/families.h"

namespace quire {

std::unique_ptr<Model> load_gpt2(Loader& loader) {
  const std::string root = loader.find_prefix({"transformer.", ""}, "wte.weight");
  constexpr NormTraits kNorm{.layer_norm = true};
  Ends ends{.embedding = Embedding(loader, root + "wte").with_positions(loader, root + "wpe"),
            .norm = {loader, root + "ln_f", kNorm},
            .head = Linear::head(loader, "lm_head", root + "wte")};
  return make_decoder(loader, std::move(ends), [&](AttentionGroup& group, int layer) {
    const std::string name = fmt::format("{}h.{}", root, layer);
    loader.expect_transposed(name);
    for (const char* mask : {".attn.bias", ".attn.masked_bias"}) loader.skip(name + mask);
    return Block{
        .attention_norm = {loader, name + ".ln_1", kNorm},
        .attention = {loader, name + ".attn", group, {.fused_name = "c_attn", .out_name = "c_proj"}},
        .mlp_norm = {loader, name + ".ln_2", kNorm},
        .mlp = std::make_unique<Mlp>(loader, name + ".mlp", MlpNames{.gate = "", .up = "c_fc", .down = "c_proj"})};
  });
}

}  // namespace quire
