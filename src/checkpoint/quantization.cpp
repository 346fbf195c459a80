#include "checkpoint/quantization.h"

#include <optional>

#include "checkpoint/dialects/dialects.h"
#include "checkpoint/files.h"

namespace quire {
namespace {

using namespace checkpoint;

constexpr std::string_view kSupported = "the methods are fp8, compressed-tensors, modelopt, quark, gptq and awq";

Declaration read_config(const Json& json) {
  const Json method = json["quant_method"];
  const std::string name = method ? method.string() : json["producer"]["name"].string("");
  if (name == "fp8") return read_fp8(json);
  if (name == "compressed-tensors" || name == "compressed_tensors") return read_compressed_tensors(json);
  if (name == "modelopt") return read_modelopt(json);
  if (name == "quark") return read_quark(json);
  if (name == "gptq") return read_gptq(json);
  if (name == "awq") return read_awq(json);
  (method ? method : json).refuse(kSupported);
}

std::optional<Declaration> detect(const std::filesystem::path& folder, std::string_view hf_overrides) {
  const PatchedJson json = read_config_json(folder, hf_overrides);
  if (!json["quantization_config"].empty()) return read_config(json["quantization_config"]);
  if (const auto file = folder / "hf_quant_config.json"; is_file(file)) return read_modelopt(Json::read(file));
  if (!json["compression_config"].empty()) return read_config(json["compression_config"]);
  if (const auto file = folder / "quantize_config.json"; is_file(file)) {
    const Json settings = Json::read(file);
    return settings["quant_method"] ? read_config(settings) : read_gptq(settings);
  }
  return {};
}

}  // namespace

Quantization Quantization::read(const std::filesystem::path& folder, std::string_view hf_overrides) {
  Quantization quantization;
  if (auto declaration = detect(folder, hf_overrides)) {
    quantization.declaration_ = std::make_shared<Declaration>(std::move(*declaration));
  }
  return quantization;
}

std::string_view Quantization::method() const { return declaration_ ? declaration_->method : ""; }

bool Quantization::agrees_with(std::string_view flag) const {
  return flag.empty() || flag == (declaration_ ? method() : "fp8");
}

bool Quantization::declares_fp8_kv_cache() const { return declaration_ && declaration_->fp8_kv_cache; }

QuantScheme Quantization::scheme(std::string_view module) const {
  if (!declaration_) return {};
  const std::string name(module);
  for (const Rule& rule : declaration_->rules) {
    if (rule.modules(name)) return rule.scheme;
  }
  return {};
}

}  // namespace quire
