// Granite and Granite MoE: Llama with multipliers, all of which fold into the embedding and the norms.
#include "layers/integer_module.h"
#include "models/families.h"

namespace quire {

// Only norms read the residual stream. Kept divided by the residual multiplier, it takes each delta as it comes, so no
// matrix needs rescaling.
std::unique_ptr<Model> load_granite(Loader& loader) {
  const ModelConfig& config = loader.checkpoint().config();
  const double stream_scale = 1 / config.residual_multiplier;
  const bool renamed = !matrix_name(loader.checkpoint(), "model.layers.0.block_sparse_moe.router").empty();
  const ExpertNames experts{.router = renamed ? "router" : "router.layer",
                            .up_stack = "input_linear.weight",
                            .down_stack = "output_linear.weight"};
  return load_llama(loader, {.norm = {.stream_scale = stream_scale},
                             .embedding_gain = config.embedding_multiplier * stream_scale,
                             .logit_gain = static_cast<float>(1 / config.logit_divisor),
                             .experts_module = "block_sparse_moe",
                             .experts = experts});
}

}  // namespace quire
