// AMD Quark's native export.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "checkpoint/dialects/dialects.h"

namespace quire::checkpoint {
namespace {

using Weights = QuantScheme::Weights;
using Input = QuantScheme::Input;

// Checks that `tensor` is E4M3, and describes the rest of it: "static per_tensor", "dynamic per_channel".
std::string fp8_scaling(const Json& tensor) {
  if (tensor.is_array()) tensor.refuse("a tensor must be quantized in one stage");
  const std::string type = tensor["dtype"].string();
  if (type != "fp8_e4m3" && type != "fp8_e4m3fnuz") tensor["dtype"].refuse("it must be fp8_e4m3");
  return (tensor["is_dynamic"].boolean(false) ? "dynamic " : "static ") + tensor["qscheme"].string();
}

Weights read_weights(const Json& tensor) {
  const std::string scaling = fp8_scaling(tensor);
  if (scaling == "static per_tensor") return Weights::fp8_tensor;
  if (scaling == "static per_channel") {
    const Json axis = tensor["ch_axis"];
    if (axis && axis.integer(-2, 1) % 2 != 0) axis.refuse("each output must have its scale");
    return Weights::fp8_channel;
  }
  if (scaling != "static per_block") {
    tensor.refuse(fmt::format("its scales are {}, not static per_tensor, per_channel or per_block", scaling));
  }
  check_block_size(tensor["block_size"]);
  return Weights::fp8_block;
}

Input read_input(const Json& tensor) {
  if (!tensor) return Input::none;
  const std::string scaling = fp8_scaling(tensor);
  if (scaling == "static per_tensor") return Input::static_tensor;
  if (scaling == "dynamic per_tensor" || scaling == "dynamic per_channel") return Input::dynamic_token;
  if (scaling != "dynamic per_group") {
    tensor.refuse(fmt::format(
        "its scales are {}, not static per_tensor, or dynamic per_tensor, per_channel or per_group", scaling));
  }
  check_group_size(tensor["group_size"]);
  return Input::dynamic_group;
}

void check_attention_scale(const Json& tensor) {
  if (!tensor) return;
  const std::string scaling = fp8_scaling(tensor);
  if (scaling != "static per_tensor") tensor.refuse(fmt::format("its scales are {}, not static per_tensor", scaling));
}

// The output of a q, k or v projection is quantized only to give attention its scale.
QuantScheme read_layer(const Json& layer, std::string_view modules = {}) {
  if (layer["bias"]) layer["bias"].refuse("biases cannot be quantized");
  constexpr std::array kAttention{"q_proj", "k_proj", "v_proj"};
  if (layer["output_tensors"] &&
      std::ranges::none_of(kAttention, [&](const char* end) { return modules.ends_with(end); })) {
    layer["output_tensors"].refuse("only the outputs of q_proj, k_proj and v_proj can be quantized");
  }
  check_attention_scale(layer["output_tensors"]);
  if (layer["weight"]) return {read_weights(layer["weight"]), read_input(layer["input_tensors"])};
  if (layer["input_tensors"]) layer["weight"].refuse("FP8 inputs need FP8 weights");
  return {};
}

// Smoothing and rounding algorithms leave ordinary weights. A rotation may need steps at run time.
void check_algorithm(const Json& algorithm) {
  const std::string name = algorithm["name"].string("");
  const bool online = name == "quarot" || name == "rotation";
  for (const char* step : {"online_r1_rotation", "r3", "r4"}) {
    // QuaRot has both of its run-time rotations unless it says otherwise.
    if (online && algorithm[step].boolean(name == "quarot" && step[0] == 'r')) {
      algorithm[step].refuse("activations cannot be rotated");
    }
  }
}

Modules modules_of(const std::string& text, const Json& entry) {
  return text.starts_with("re:") ? modules_by_regex(text.substr(3), entry) : modules_by_glob(text);
}

}  // namespace

Declaration read_quark(const Json& json) {
  const Json format = json["export"]["weight_format"];
  if (format.string("real_quantized") != "real_quantized") format.refuse("it must be real_quantized");
  if (!json["global_quant_config"]) json["global_quant_config"].reject("an object");
  for (const Json& algorithm : json["algo_config"].items()) check_algorithm(algorithm);
  check_attention_scale(json["softmax_quant_spec"]);
  for (const auto& entry : json["kv_cache_quant_config"].members())
    check_attention_scale(entry.second["output_tensors"]);

  Declaration declaration{.method = "quark"};
  for (const Json& entry : json["exclude"].items()) declaration.rules.push_back({modules_of(entry.string(), entry)});
  // Sorted by key, which is also the order in which Transformers saves them.
  for (const auto& [modules, layer] : json["layer_quant_config"].members()) {
    declaration.rules.push_back({modules_of(modules, layer), read_layer(layer, modules)});
  }
  const Json linear = json["layer_type_quant_config"]["Linear"];
  declaration.rules.push_back({all_modules(), read_layer(linear ? linear : json["global_quant_config"])});
  return declaration;
}

}  // namespace quire::checkpoint
