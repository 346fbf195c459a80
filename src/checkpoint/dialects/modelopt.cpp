// NVIDIA's Model Optimizer. hf_quant_config.json and config.json say the same under different keys.
#include "checkpoint/dialects/dialects.h"

namespace quire::checkpoint {
namespace {

QuantScheme read_algorithm(const Json& json) {
  using Weights = QuantScheme::Weights;
  using Input = QuantScheme::Input;
  const std::string name = json["quant_algo"].string();
  if (name == "FP8") return {Weights::fp8_tensor, Input::static_tensor};
  if (name == "FP8_PER_CHANNEL_PER_TOKEN") return {Weights::fp8_channel, Input::dynamic_token};
  if (name != "FP8_PB_WO" && name != "fp8_pb_wo") {
    json["quant_algo"].refuse("the algorithms are FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO and mixtures of them");
  }
  if (json["group_size"]) check_group_size(json["group_size"]);
  return {Weights::fp8_block, Input::none};
}

bool read_cache(const Json& json) {
  const Json cache = json["kv_cache_quant_algo"] ? json["kv_cache_quant_algo"] : json["kv_cache_scheme"];
  if (!cache) return false;
  const bool fp8 = cache.is_string() ? cache.string() == "FP8"
                                     : cache["type"].string("") == "float" && cache["num_bits"].integer(1, 64) == 8;
  if (!fp8) cache.refuse("a quantized cache must be FP8");
  return true;
}

}  // namespace

Declaration read_modelopt(const Json& json) {
  const Json settings = json["quantization"] ? json["quantization"] : json;
  Declaration declaration{.method = "modelopt", .fp8_kv_cache = read_cache(settings)};
  for (const char* key : {"exclude_modules", "ignore"}) {
    for (const Json& entry : settings[key].items()) declaration.rules.push_back({modules_by_parts(entry.string())});
  }
  if (settings["quant_algo"].string("") == "MIXED_PRECISION") {
    for (const auto& [name, layer] : settings["quantized_layers"].members()) {
      declaration.rules.push_back({modules_named(name), read_algorithm(layer)});
    }
  } else if (settings["quant_algo"] || !declaration.fp8_kv_cache) {
    declaration.rules.push_back({all_modules(), read_algorithm(settings)});
  }
  return declaration;
}

}  // namespace quire::checkpoint
