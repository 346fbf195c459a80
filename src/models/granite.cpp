// Granite and Granite MoE: Llama with multipliers, all of which fold into the embedding and the norms.
#include "models/families.h"

namespace quire {

// Only norms read the residual stream. Kept divided by the residual multiplier, it takes each delta as it comes, so no
// matrix needs rescaling.
std::unique_ptr<Model> load_granite(Loader& loader) {
  const ModelConfig& config = loader.checkpoint().config();
  const double stream_scale = 1 / config.residual_multiplier;
  // Transformers 5 can save the experts under other names than those that they were published with.
  const ExpertNames experts =
      loader.checkpoint().contains("model.layers.0.block_sparse_moe.router.weight")
          ? ExpertNames{"router", std::nullopt}
          : ExpertNames{"router.layer", std::nullopt, "input_linear.weight", "output_linear.weight"};
  return load_llama(loader, {.norm = {.stream_scale = stream_scale},
                             .embedding_gain = config.embedding_multiplier * stream_scale,
                             .logit_gain = static_cast<float>(1 / config.logit_divisor),
                             .experts_module = "block_sparse_moe",
                             .experts = experts});
}

}  // namespace quire
