#include "checkpoint/config_experts.h"

#include "checkpoint/config_values.h"

namespace quire::checkpoint {

ExpertsConfig read_experts(const PatchedJson& json, const ModelConfig& config) {
  const bool qwen2 = config.family == Family::qwen2_moe;
  const bool qwen3 = config.family == Family::qwen3_moe;
  ExpertsConfig experts{.count = 8, .top_k = 2, .width = config.intermediate_size};
  if (qwen2) experts = {.count = 60, .top_k = 4, .width = 1408};
  if (qwen3) experts = {.count = 128, .top_k = 8, .width = 768};

  // An override in either spelling beats the file in either.
  const Json count = first_of(
      {json.patch["num_experts"], json.patch["num_local_experts"], json["num_experts"], json["num_local_experts"]});
  experts.count = size_or(count, experts.count, kMaxCount);
  const Json top_k = json["num_experts_per_tok"];
  experts.top_k = size_or(top_k, experts.top_k, kMaxCount);
  if (experts.top_k > experts.count) top_k.reject(fmt::format("at most the {} experts", experts.count));
  experts.layers.assign(config.layers, true);
  if (!qwen2 && !qwen3) return experts;

  experts.width = size_or(json["moe_intermediate_size"], experts.width, kMaxWidth);
  if (qwen2) experts.shared_width = size_or(json["shared_expert_intermediate_size"], 5632, kMaxWidth);
  experts.normalize = json["norm_topk_prob"].boolean(false);
  const int step = size_or(json["decoder_sparse_step"], 1, kMaxCount);
  for (int layer = 0; layer < config.layers; ++layer) experts.layers[layer] = (layer + 1) % step == 0;
  for (const Json& dense : json["mlp_only_layers"].items()) {
    if (const int64_t layer = dense.integer(0, kMaxCount); layer < config.layers) experts.layers[layer] = false;
  }
  return experts;
}

}  // namespace quire::checkpoint
