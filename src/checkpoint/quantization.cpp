#include "checkpoint/quantization.h"

#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"
#include "checkpoint/json.h"

namespace quire {
namespace {

using checkpoint::Json;

constexpr std::string_view kMethod = "compressed-tensors";
constexpr std::string_view kPerTensor = "static tensor";
constexpr std::string_view kSupported = "the only quantized checkpoints that load are compressed-tensors FP8";

// An entry of `targets` or `ignore`: a module's full name, "re:" and a pattern anchored at the start, or a class.
class Target {
 public:
  enum Match : uint8_t { none, by_class, by_pattern, by_name };  // a later one wins

  explicit Target(const Json& entry) : text_(entry.string()) {
    if (!text_.starts_with("re:")) return;
    int error = 0;
    PCRE2_SIZE offset = 0;
    pattern_ = {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text_.data()) + 3, text_.size() - 3, PCRE2_ANCHORED, &error,
                              &offset, nullptr),
                pcre2_code_free};
    if (pattern_) return;
    std::array<char, 256> reason{};
    pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
    entry.reject(fmt::format("a valid regular expression ({})", reason.data()));
  }

  Match match(std::string_view module) const {
    if (!pattern_) return text_ == module ? by_name : text_ == "Linear" ? by_class : none;
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(pcre2_match_data_create(1, nullptr),
                                                                                   pcre2_match_data_free);
    const int result = pcre2_match(pattern_.get(), reinterpret_cast<PCRE2_SPTR>(module.data()), module.size(), 0, 0,
                                   data.get(), nullptr);
    if (result < PCRE2_ERROR_NOMATCH) fail("the quantization pattern {} is too costly to match on {}", text_, module);
    return result == PCRE2_ERROR_NOMATCH ? none : by_pattern;
  }

 private:
  std::string text_;
  std::shared_ptr<pcre2_code> pattern_;
};

// Checks that `arguments` are symmetric FP8, and describes the rest of them: "static tensor", "dynamic token".
std::string fp8_scaling(const Json& arguments) {
  const int64_t bits = arguments["num_bits"] ? arguments["num_bits"].integer(1, 64) : 8;
  const std::string type = arguments["type"].string("int");
  if (type != "float" || bits != 8) arguments.refuse(fmt::format("it is {}{}, and {}", type, bits, kSupported));
  if (!arguments["symmetric"].boolean(true)) arguments["symmetric"].refuse("FP8 scales must be symmetric");
  const int64_t group = arguments["group_size"] ? arguments["group_size"].integer(-1, 1 << 30) : 0;
  const std::string strategy = arguments["strategy"].string(group > 0 ? "group" : group < 0 ? "channel" : "tensor");
  return (arguments["dynamic"].boolean(false) ? "dynamic " : "static ") + strategy;
}

// Whether `arguments` have the scaling `finer` and not kPerTensor. Any third one is refused.
bool is_scaled_by(const Json& arguments, std::string_view finer) {
  if (!arguments) arguments.refuse("both the weights and their inputs must be FP8");
  const std::string scaling = fp8_scaling(arguments);
  if (scaling != kPerTensor && scaling != finer) {
    arguments.refuse(fmt::format("its scales are {}, not {} or {}", scaling, kPerTensor, finer));
  }
  return scaling == finer;
}

QuantScheme read_group(const Json& group, const Json& default_format) {
  using Weights = QuantScheme::Weights;
  using Input = QuantScheme::Input;
  const bool by_channel = is_scaled_by(group["weights"], "static channel");
  const bool by_token = is_scaled_by(group["input_activations"], "dynamic token");
  if (group["output_activations"]) group["output_activations"].refuse("outputs cannot be quantized");
  const Json format = group["format"] ? group["format"] : default_format;
  const std::string name = format.string("float-quantized");
  if (name != "float-quantized" && name != "naive-quantized") {
    format.refuse("the formats are float-quantized and naive-quantized");
  }
  return {by_channel ? Weights::fp8_channel : Weights::fp8_tensor,
          by_token ? Input::dynamic_token : Input::static_tensor};
}

// The description of the quantization, or an empty one.
Json detect(const std::filesystem::path& folder, std::string_view hf_overrides) {
  const checkpoint::PatchedJson json = checkpoint::read_config_json(folder, hf_overrides);
  if (!json["quantization_config"].empty()) return json["quantization_config"];
  const auto refuse_file = [&](const char* file, std::string_view method) {
    if (!checkpoint::is_file(folder / file)) return;
    fail("{} declares {} quantization, which is not supported: {}", (folder / file).string(), method, kSupported);
  };
  refuse_file("hf_quant_config.json", "modelopt");
  if (!json["compression_config"].empty()) return json["compression_config"];
  refuse_file("quantize_config.json", "gptq");
  return {};
}

}  // namespace

struct Quantization::Rules {
  // By the target's text: of two patterns that match, compressed-tensors takes the one that sorts first.
  std::map<std::string, std::pair<Target, QuantScheme>> targets;
  std::vector<Target> ignore;
  bool fp8_kv_cache = false;
};

Quantization Quantization::read(const std::filesystem::path& folder, std::string_view hf_overrides) {
  const Json json = detect(folder, hf_overrides);
  if (json.empty()) return {};
  const Json method = json["quant_method"];
  if (!method) json.refuse(kSupported);
  if (method.string() != kMethod && method.string() != "compressed_tensors") method.refuse(kSupported);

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

  auto rules = std::make_shared<Rules>();
  for (const auto& [name, group] : json["config_groups"].members()) {
    const QuantScheme scheme = read_group(group, json["format"]);
    if (group["targets"].empty()) group["targets"].reject("a list of modules");
    for (const Json& target : group["targets"].items()) {
      rules->targets.insert_or_assign(target.string(), std::pair(Target(target), scheme));
    }
  }
  for (const Json& target : json["ignore"].items()) rules->ignore.emplace_back(target);
  if (const Json cache = json["kv_cache_scheme"]) {
    const std::string scaling = fp8_scaling(cache);
    if (scaling != kPerTensor) cache.refuse(fmt::format("its scales are {}, not {}", scaling, kPerTensor));
    rules->fp8_kv_cache = true;
  }
  Quantization quantization;
  quantization.rules_ = std::move(rules);
  return quantization;
}

std::string_view Quantization::method() const { return rules_ ? kMethod : ""; }

bool Quantization::declares_fp8_kv_cache() const { return rules_ && rules_->fp8_kv_cache; }

QuantScheme Quantization::scheme(std::string_view module) const {
  const auto matches = [&](const Target& target) { return target.match(module) != Target::none; };
  if (!rules_ || std::ranges::any_of(rules_->ignore, matches)) return {};
  QuantScheme scheme;
  Target::Match best = Target::none;
  for (const auto& [text, rule] : rules_->targets) {
    if (const Target::Match match = rule.first.match(module); match > best) {
      best = match;
      scheme = rule.second;
    }
  }
  return scheme;
}

std::vector<float> read_scales(const Checkpoint& checkpoint, std::string_view name, int64_t count) {
  const Shape& shape = checkpoint.shape(name);
  const bool fits = shape == Shape{count} || (shape.empty() && count == 1);
  const Tensor tensor = checkpoint.get(name, fits ? shape : Shape{count, 1});
  if (tensor.dtype == DType::i32 || tensor.dtype == DType::e4m3) {
    fail("the scale {} has the type {}, not float32, bfloat16 or float16", name, tensor.dtype);
  }
  std::vector<float> scales(count);
  to_floats(tensor.data, tensor.dtype, scales);
  for (const float scale : scales) {
    // A subnormal scale has no finite reciprocal.
    if (!std::isnormal(scale) || scale < 0) fail("the scale {} holds {}, but must be finite and above 0", name, scale);
  }
  return scales;
}

KvScales read_kv_scales(const Checkpoint& checkpoint, std::string_view attention) {
  constexpr std::array<std::string_view, 2> kSpellings[] = {
      {"k_scale", "v_scale"},
      {"k_proj.output_scale", "v_proj.output_scale"},
      {"k_proj.k_scale", "v_proj.v_scale"},
      {"attn.k_scale", "attn.v_scale"},
      {"kv_scale", ""},
  };
  KvScales scales;
  for (const auto& spelling : kSpellings) {
    for (const std::string_view suffix : spelling) {
      std::string name = fmt::format("{}.{}", attention, suffix);
      if (!checkpoint.contains(name)) continue;
      scales.v = read_scales(checkpoint, name).front();
      if (scales.tensors.empty()) scales.k = scales.v;
      scales.source += fmt::format("{}{}", scales.tensors.empty() ? "" : " and ", suffix);
      scales.tensors.push_back(std::move(name));
    }
    if (!scales.tensors.empty()) break;
  }
  return scales;
}

}  // namespace quire
