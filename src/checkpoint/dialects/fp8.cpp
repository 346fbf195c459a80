// quant_method "fp8": AutoFP8, DeepSeek, Transformers, and Quark's export for vLLM.
#include "base/error.h"
#include "checkpoint/dialects/dialects.h"

namespace quire::checkpoint {
namespace {

// As Transformers reads an entry, which includes vLLM's full names: a regular expression for the start of the name up
// to a dot, or else the name's end. Quark may leave a glob here.
Modules ignored(const Json& entry) {
  const std::string text = entry.string();
  if (text.starts_with('*')) return modules_by_glob(text);
  const Modules start = modules_by_regex(fmt::format(R"((?:{})(?:(?<=\.)|\.|$))", text), entry);
  return [text, start](const std::string& module) { return module.ends_with(text) || start(module); };
}

}  // namespace

Declaration read_fp8(const Json& json) {
  using Weights = QuantScheme::Weights;
  using Input = QuantScheme::Input;
  if (json["fmt"].string("e4m3") != "e4m3") json["fmt"].refuse("weights must be e4m3");
  if (json["kv_cache_scheme"].string("static") != "static") json["kv_cache_scheme"].refuse("it must be static");
  const std::string activations = json["activation_scheme"].string("");
  if (activations != "static" && activations != "dynamic") json["activation_scheme"].reject("static or dynamic");

  QuantScheme scheme{Weights::fp8_tensor, Input::dynamic_token};
  if (const Json block = json["weight_block_size"]) {
    check_block_size(block);
    scheme = {Weights::fp8_block, Input::dynamic_group};
  }
  if (activations == "static") scheme.input = Input::static_tensor;

  Declaration declaration{.method = "fp8"};
  const Json list = json["ignored_layers"].empty() ? json["modules_to_not_convert"] : json["ignored_layers"];
  for (const Json& entry : list.items()) declaration.rules.push_back({ignored(entry)});
  declaration.rules.push_back({all_modules(), scheme});
  return declaration;
}

}  // namespace quire::checkpoint
