// quant_method "gptq" and "awq": AutoGPTQ, GPTQModel, AutoAWQ and AutoRound's exports in their formats.
#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "checkpoint/dialects/dialects.h"

namespace quire::checkpoint {
namespace {

using Integers = QuantScheme::Integers;
using Layout = Integers::Layout;

Json either(const Json& json, std::string_view key, std::string_view other) {
  return json[key] || !json[other] ? json[key] : json[other];
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

Integers read_sizes(const Json& json, Layout layout) {
  if (json["pack_dtype"].string("int32") != "int32") json["pack_dtype"].refuse("codes must be packed in int32");
  if (json["rotation"]) json["rotation"].refuse("activations cannot be rotated");
  const Json bits = either(json, "bits", "w_bit");
  if (layout == Layout::awq && bits.integer(1, 64) != 4) bits.refuse("AWQ weights must have 4 bits");
  const Json group = either(json, "group_size", "q_group_size");
  return {.layout = layout, .bits = read_integer_bits(bits), .group = group ? read_integer_group(group) : 128};
}

QuantScheme scheme_of(const Integers& integers) {
  return {.weights = QuantScheme::Weights::integer, .integers = integers};
}

Integers overridden(Integers integers, const Json& json) {
  if (json["bits"]) integers.bits = read_integer_bits(json["bits"]);
  if (json["group_size"]) integers.group = read_integer_group(json["group_size"]);
  integers.symmetric = json["sym"].boolean(integers.symmetric);
  integers.reordered = json["desc_act"].boolean(integers.reordered);
  return integers;
}

// All but the modules in `modules_in_block_to_quantize`, which is a list of lists.
Modules unlisted(const Json& lists) {
  std::vector<Modules> listed{modules_named("lm_head")};
  for (const Json& list : lists.items()) {
    for (const Json& entry : list.is_array() ? list.items() : std::vector{list}) {
      listed.push_back(modules_by_parts(entry.string()));
    }
  }
  return [listed](const std::string& module) {
    return std::ranges::none_of(listed, [&](const Modules& modules) { return modules(module); });
  };
}

}  // namespace

Declaration read_gptq(const Json& json) {
  if (json["is_marlin_format"].boolean(false)) json["is_marlin_format"].refuse("Marlin's layout cannot be read");
  const Json format = either(json, "checkpoint_format", "format");
  const std::string name = lower_case(format.string("gptq"));
  if (name != "gptq" && name != "gptq_v2") format.refuse("the formats are gptq and gptq_v2");
  const Integers integers = overridden(read_sizes(json, name == "gptq" ? Layout::gptq_v1 : Layout::gptq), json);

  Declaration declaration{.method = "gptq"};
  std::vector<Rule>& rules = declaration.rules;
  if (!json["lm_head"].boolean(false)) rules.push_back({modules_named("lm_head")});
  if (const Json lists = json["modules_in_block_to_quantize"]; !lists.empty()) rules.push_back({unlisted(lists)});
  for (const auto& [key, settings] : json["dynamic"].members()) {
    if (key.starts_with("-:")) {
      rules.insert(rules.begin(), {modules_by_regex(key.substr(2), settings)});
    } else {
      rules.push_back({modules_by_regex(key.substr(key.starts_with("+:") ? 2 : 0), settings),
                       scheme_of(overridden(integers, settings))});
    }
  }
  rules.push_back({all_modules(), scheme_of(integers)});
  return declaration;
}

Declaration read_awq(const Json& json) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    if (lower_case(json[key].string("gemm")) != "gemm") json[key].refuse("the layout must be gemm");
  }
  if (json["backend"].string("") == "llm-awq") json["backend"].refuse("the layout must be AutoAWQ's gemm");
  Integers integers = read_sizes(json, Layout::awq);
  integers.symmetric = !json["zero_point"].boolean(true);

  Declaration declaration{.method = "awq"};
  if (!json["lm_head"].boolean(false)) declaration.rules.push_back({modules_named("lm_head")});
  for (const Json& entry : json["modules_to_not_convert"].items()) {
    declaration.rules.push_back({modules_by_parts(entry.string())});
  }
  declaration.rules.push_back({all_modules(), scheme_of(integers)});
  return declaration;
}

}  // namespace quire::checkpoint
