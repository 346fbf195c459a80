#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <set>

#include "checkpoint/config.h"
#include "checkpoint/files.h"
#include "checkpoint/json.h"

namespace quire {
namespace {

using checkpoint::Json;

constexpr const char* kFile = "generation_config.json";
constexpr int kLargest = std::numeric_limits<int32_t>::max();

void add_eos_ids(const Json& value, std::set<int32_t>& ids) {
  for (const Json& id : value.is_array() ? value.items() : std::vector{value}) {
    if (id) ids.insert(static_cast<int32_t>(id.integer(0, kLargest)));
  }
}

std::optional<float> real(const Json& value, bool zero_allowed, double highest) {
  if (!value) return {};
  const double number = value.number();
  if (number < 0 || number > highest || (!zero_allowed && static_cast<float>(number) == 0)) {
    value.reject(fmt::format("{} 0 and at most {}", zero_allowed ? "at least" : "above", highest));
  }
  return static_cast<float>(number);
}

std::optional<float> penalty(const Json& value) {
  if (!value) return {};
  if (value.number() < -2 || value.number() > 2) value.reject("from -2 to 2");
  return static_cast<float>(value.number());
}

Json read_overrides(std::string_view text) {
  constexpr std::string_view kKeys[] = {"temperature",
                                        "top_k",
                                        "top_p",
                                        "min_p",
                                        "repetition_penalty",
                                        "presence_penalty",
                                        "frequency_penalty",
                                        "skip_special_tokens",
                                        "max_new_tokens",
                                        "eos_token_id"};
  if (text.empty()) return {};
  Json overrides = Json::parse(text, "--override-generation-config");
  for (const auto& [key, value] : overrides.members()) {
    if (std::ranges::count(kKeys, key) == 0) value.refuse(fmt::format("the keys are {}", fmt::join(kKeys, ", ")));
  }
  return overrides;
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& folder, const GenerationOptions& options) {
  const Json own = checkpoint::is_file(folder / kFile) ? Json::read(folder / kFile) : Json();
  const bool named = options.source != "auto" && options.source != "vllm";
  checkpoint::PatchedJson json{.patch = read_overrides(options.overrides)};
  if (options.source == "auto") json.file = own;
  if (named) json.file = Json::read(std::filesystem::path(options.source) / kFile);

  std::set<int32_t> eos_ids;
  add_eos_ids(checkpoint::read_config_json(folder, options.hf_overrides)["eos_token_id"], eos_ids);
  for (const Json& source : {own, json.file, json.patch}) add_eos_ids(source["eos_token_id"], eos_ids);

  GenerationConfig config;
  config.eos_ids.assign(eos_ids.begin(), eos_ids.end());
  config.temperature = real(json["temperature"], true, 1e6);
  config.top_p = real(json["top_p"], false, 1);
  config.min_p = real(json["min_p"], true, 1);
  config.repetition_penalty = real(json["repetition_penalty"], false, 1e6);
  if (config.repetition_penalty == 1.0F) config.repetition_penalty.reset();
  config.presence_penalty = penalty(json["presence_penalty"]);
  config.frequency_penalty = penalty(json["frequency_penalty"]);
  if (const Json skip = json["skip_special_tokens"]) config.skip_special_tokens = skip.boolean(true);
  if (const Json top_k = json["top_k"]) config.top_k = std::max(0, static_cast<int>(top_k.integer(-1, kLargest)));
  if (const Json limit = json["max_new_tokens"]) {
    config.max_new_tokens = static_cast<int>(limit.integer(1, kLargest));
    config.max_new_tokens_is_cap = named || json.patch.has("max_new_tokens");
  }
  return config;
}

}  // namespace quire
