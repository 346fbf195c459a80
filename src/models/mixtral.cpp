// Mixtral: Mistral with experts.
#include "layers/integer_module.h"
#include "models/families.h"

namespace quire {

std::unique_ptr<Model> load_mixtral(Loader& loader) {
  // Transformers 5 can save it under the names that Qwen's mixtures have.
  if (!matrix_name(loader.checkpoint(), "model.layers.0.mlp.gate").empty()) return load_llama(loader, {});
  return load_llama(loader, {.experts_module = "block_sparse_moe", .experts = {.each = {"w1", "w3", "w2"}}});
}

}  // namespace quire
