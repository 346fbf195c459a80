// quant_method "compressed-tensors", which llm-compressor writes.
#include <map>

#include "base/error.h"
#include "checkpoint/dialects/dialects.h"

namespace quire::checkpoint {
namespace {

using Weights = QuantScheme::Weights;
using Input = QuantScheme::Input;

// The kinds of entry in `targets` and `ignore`, in order of priority.
enum class Target : uint8_t { name, pattern, linear_class };

Target kind_of(std::string_view text) {
  return text.starts_with("re:") ? Target::pattern : text == "Linear" ? Target::linear_class : Target::name;
}

Modules modules_of(const Json& entry) {
  const std::string text = entry.string();
  if (kind_of(text) == Target::pattern) return modules_by_regex(text.substr(3), entry);
  return kind_of(text) == Target::linear_class ? all_modules() : modules_named(text);
}

// "float8", "int4".
std::string type_of(const Json& arguments) {
  const int64_t bits = arguments["num_bits"] ? arguments["num_bits"].integer(1, 64) : 8;
  return fmt::format("{}{}", arguments["type"].string("int"), bits);
}

// "static tensor", "dynamic token".
std::string scaling_of(const Json& arguments) {
  const int64_t group = arguments["group_size"] ? arguments["group_size"].integer(-1, 1 << 30) : 0;
  const std::string strategy = arguments["strategy"].string(group > 0 ? "group" : group < 0 ? "channel" : "tensor");
  return (arguments["dynamic"].boolean(false) ? "dynamic " : "static ") + strategy;
}

std::string fp8_scaling(const Json& arguments) {
  if (type_of(arguments) != "float8") arguments.refuse(fmt::format("it is {}, not FP8", type_of(arguments)));
  if (!arguments["symmetric"].boolean(true)) arguments["symmetric"].refuse("FP8 scales must be symmetric");
  return scaling_of(arguments);
}

Weights read_weights(const Json& arguments) {
  const std::string scaling = fp8_scaling(arguments);
  if (scaling == "static tensor") return Weights::fp8_tensor;
  if (scaling == "static channel") return Weights::fp8_channel;
  if (scaling != "static block") {
    arguments.refuse(fmt::format("its scales are {}, not static tensor, channel or block", scaling));
  }
  check_block_size(arguments["block_structure"]);
  return Weights::fp8_block;
}

Input read_input(const Json& arguments) {
  if (!arguments) return Input::none;
  const std::string scaling = fp8_scaling(arguments);
  if (scaling == "static tensor") return Input::static_tensor;
  // One dynamic scale for a whole batch would make a request's output depend on the others.
  if (scaling == "dynamic token" || scaling == "dynamic tensor") return Input::dynamic_token;
  if (scaling != "dynamic group") {
    arguments.refuse(fmt::format("its scales are {}, not static tensor, or dynamic tensor, token or group", scaling));
  }
  check_group_size(arguments["group_size"]);
  return Input::dynamic_group;
}

// For the cache, and for attention's queries.
void check_attention_scales(const Json& arguments) {
  const std::string scaling = fp8_scaling(arguments);
  if (scaling != "static tensor" && scaling != "static attn_head") {
    arguments.refuse(fmt::format("its scales are {}, not static tensor or attn_head", scaling));
  }
}

// A group without weights quantizes the inputs of attention modules, which it names by class or by pattern.
bool is_for_attention(const Json& group) {
  if (group["weights"]) return false;
  for (const Json& target : group["targets"].items()) {
    const std::string text = target.string();
    if (!text.ends_with("Attention") && !text.ends_with("attn") && !text.ends_with("attn$")) {
      group["weights"].refuse("only attention may have FP8 inputs without FP8 weights");
    }
  }
  return true;
}

QuantScheme::Integers read_integers(const Json& arguments, const Json& format) {
  using Layout = QuantScheme::Integers::Layout;
  QuantScheme::Integers integers{.bits = arguments["num_bits"] ? read_integer_bits(arguments["num_bits"]) : 8,
                                 .symmetric = arguments["symmetric"].boolean(true)};
  const std::string scaling = scaling_of(arguments);
  if (scaling == "static group") {
    integers.group = read_integer_group(arguments["group_size"]);
  } else if (scaling != "static channel" && scaling != "static tensor") {
    arguments.refuse(fmt::format("its scales are {}, not static tensor, channel or group", scaling));
  }
  const Json order = arguments["actorder"];
  integers.reordered =
      order.is_string() ? order.string() == "group" || order.string() == "dynamic" : order.boolean(false);

  const std::string name = format.string("pack-quantized");
  if (name == "pack-quantized") return integers;
  if ((name != "int-quantized" && name != "naive-quantized") || integers.bits != 8 || !integers.symmetric) {
    format.refuse("integers must be pack-quantized, or int-quantized if they are symmetric and have 8 bits");
  }
  integers.layout = Layout::bytes;
  return integers;
}

QuantScheme read_integer_scheme(const Json& group, const Json& format) {
  QuantScheme scheme{.weights = Weights::integer, .integers = read_integers(group["weights"], format)};
  const Json input = group["input_activations"];
  if (!input) return scheme;
  if (type_of(input) != "int8" || scheme.integers.bits != 8) {
    input.refuse(fmt::format("it is {} with {} weights, but the pairs are int8 with int8, and FP8 with FP8",
                             type_of(input), type_of(group["weights"])));
  }
  const std::string scaling = scaling_of(input);
  if (scaling != "static tensor" && scaling != "dynamic token" && scaling != "dynamic tensor") {
    input.refuse(fmt::format("its scales are {}, not static tensor, or dynamic tensor or token", scaling));
  }
  scheme.input = scaling == "static tensor" ? Input::static_tensor : Input::dynamic_token;
  scheme.integers.symmetric_input = input["symmetric"].boolean(true);
  return scheme;
}

QuantScheme read_group(const Json& group, const Json& default_format) {
  const Json format = group["format"] ? group["format"] : default_format;
  if (group["weights"]["type"].string("int") == "int") return read_integer_scheme(group, format);
  const QuantScheme scheme{read_weights(group["weights"]), read_input(group["input_activations"])};
  const std::string name = format.string("float-quantized");
  if (name != "float-quantized" && name != "naive-quantized") {
    format.refuse("the formats are float-quantized and naive-quantized");
  }
  return scheme;
}

void check_storage(const Json& json) {
  // The format "dense" stores a sparse matrix as any other, zeros and all.
  const Json sparsity = json["sparsity_config"];
  if (!sparsity.empty() && sparsity["format"].string("") != "dense") {
    (sparsity["format"] ? sparsity["format"] : sparsity).refuse("weights must be stored dense");
  }
  if (!json["transform_config"].empty()) json["transform_config"].refuse("weights must not be transformed");
  const std::string status = json["quantization_status"].string("compressed");
  if (!json["config_groups"].empty() && status != "compressed" && status != "frozen") {
    json["quantization_status"].refuse("the checkpoint must be saved compressed");
  }
}

}  // namespace

Declaration read_compressed_tensors(const Json& json) {
  check_storage(json);
  Declaration declaration{.method = "compressed-tensors"};
  for (const Json& entry : json["ignore"].items()) declaration.rules.push_back({modules_of(entry)});

  // Of two patterns that match, the library takes the one that sorts first.
  std::map<std::pair<Target, std::string>, Rule> targets;
  for (const auto& [name, group] : json["config_groups"].members()) {
    if (group["targets"].empty()) group["targets"].reject("a list of modules");
    if (group["output_activations"]) group["output_activations"].refuse("outputs cannot be quantized");
    if (is_for_attention(group)) {
      check_attention_scales(group["input_activations"]);
      continue;
    }
    const QuantScheme scheme = read_group(group, json["format"]);
    for (const Json& entry : group["targets"].items()) {
      targets[{kind_of(entry.string()), entry.string()}] = {modules_of(entry), scheme};
    }
  }
  for (auto& target : targets) declaration.rules.push_back(std::move(target.second));

  if (const Json cache = json["kv_cache_scheme"]) {
    check_attention_scales(cache);
    declaration.fp8_kv_cache = true;
  }
  return declaration;
}

}  // namespace quire::checkpoint
