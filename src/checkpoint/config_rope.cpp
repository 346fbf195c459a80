#include "checkpoint/config_rope.h"

#include <cmath>

#include "checkpoint/config_values.h"

namespace quire::checkpoint {
namespace {

bool by_layer_type(const Json& all) { return all.has("full_attention") || all.has("sliding_attention"); }

// Transformers 4 writes rope_scaling. Transformers 5 writes rope_parameters, perhaps with an entry for each layer type.
Json rope_parameters(const Json& json, bool slides, Family family) {
  Json all = json["rope_scaling"].empty() ? json["rope_parameters"] : json["rope_scaling"];
  if (family == Family::gemma3 && slides && !by_layer_type(all)) {
    // What names no layer type is for Gemma 3's full layers alone.
    all = json["rope_parameters"];
    if (!by_layer_type(all)) return {};
  }
  if (!by_layer_type(all)) return all;
  Json own = all[slides ? "sliding_attention" : "full_attention"];
  if (!own) own.reject("an object");
  return own;
}

int rotated_channels(const Json& part, const ModelConfig& config) {
  if (!part || part.number() == 1) return 0;
  if (config.family != Family::phi3) part.refuse("in this architecture RoPE must cover the whole head");
  const int channels = static_cast<int>(config.head_dim * positive(part, 1));
  if (channels == 0 || channels % 2 != 0) part.reject(fmt::format("an even share of {} channels", config.head_dim));
  return channels;
}

void read_llama3(const Json& parameters, RopeConfig& rope) {
  rope.type = RopeConfig::llama3;
  rope.factor = positive(parameters["factor"]);
  rope.low_freq_factor = positive(parameters["low_freq_factor"]);
  rope.high_freq_factor = positive(parameters["high_freq_factor"]);
  if (rope.high_freq_factor <= rope.low_freq_factor) parameters["high_freq_factor"].reject("above low_freq_factor");
}

void read_yarn(const Json& parameters, RopeConfig& rope) {
  rope.type = RopeConfig::yarn;
  rope.low_freq_factor = positive_or(parameters["beta_slow"], 1);
  rope.high_freq_factor = positive_or(parameters["beta_fast"], 32);
  if (rope.high_freq_factor < rope.low_freq_factor) parameters["beta_fast"].reject("at least beta_slow");
  rope.truncate = parameters["truncate"].boolean(true);

  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(rope.factor, 1.0)); };
  const auto given = [](const Json& value) { return value && value.number() != 0; };
  const Json over = parameters["mscale"];
  const Json under = parameters["mscale_all_dim"];
  const double usual = given(over) && given(under) ? gain(positive(over)) / gain(positive(under)) : gain(1);
  // The last three keys are vLLM's, which Transformers passes over.
  rope.gain = positive_or(parameters["attention_factor"], usual * positive_or(parameters["attn_factor"], 1));
  if (const Json part = parameters["extrapolation_factor"]; part && part.number() != 1) part.refuse("it must be 1");
  if (const Json on = parameters["apply_yarn_scaling"]; !on.boolean(true)) on.refuse("set attention_factor to 1");
}

void read_longrope(const Json& parameters, int pairs, RopeConfig& rope) {
  const auto factors = [&](const Json& list) {
    std::vector<double> values;
    for (const Json& item : list.items()) values.push_back(positive(item));
    if (std::ssize(values) != pairs) list.reject(fmt::format("a list of {} numbers", pairs));
    return values;
  };
  rope.type = RopeConfig::longrope;
  rope.short_factors = factors(parameters["short_factor"]);
  rope.long_factors = factors(parameters["long_factor"]);
  for (const char* key : {"short_mscale", "long_mscale"}) {
    if (parameters[key]) parameters[key].refuse("attention_factor must serve for both lengths");
  }
  const double growth = std::log(std::max(rope.factor, 1.0)) / std::log(std::max(rope.original_max_positions, 2));
  rope.gain = positive_or(parameters["attention_factor"], std::sqrt(1 + growth));
}

RopeConfig read_rope(const PatchedJson& json, bool slides, const ModelConfig& config) {
  const bool phi3 = config.family == Family::phi3;
  const bool gemma3 = config.family == Family::gemma3;
  const bool local = gemma3 && slides;
  // An override in either spelling beats the file in either, and one that gives no theta keeps the file's.
  const Json patched = rope_parameters(json.patch, slides, config.family);
  const Json stored = rope_parameters(json.file, slides, config.family);
  const bool replaced = json.patch.has("rope_scaling") || json.patch.has("rope_parameters");
  const Json parameters = (local ? static_cast<bool>(patched) : replaced) ? patched : stored;
  const auto anywhere = [&](std::string_view key, std::string_view outer_key) {
    return first_of({patched[key], json.patch[outer_key], stored[key], json.file[outer_key]});
  };

  RopeConfig rope;
  const Json theta = anywhere("rope_theta", local ? "rope_local_base_freq" : "rope_theta");
  rope.theta = positive_or(theta, (gemma3 && !slides) || config.family == Family::mixtral ? 1e6 : 1e4, 1e30);
  rope.rotated = rotated_channels(anywhere("partial_rotary_factor", "partial_rotary_factor"), config);

  const Json type = first_of({parameters["rope_type"], parameters["type"]});
  if (!type && parameters["factor"]) parameters["rope_type"].reject("given beside a factor");
  const std::string name = type.string("default");
  if (name == "default") return rope;
  if (name == "linear") {
    rope.type = RopeConfig::linear;
    rope.factor = positive(parameters["factor"]);
    return rope;
  }

  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  rope.original_max_positions =
      size_or(first_of({json[kOriginal], parameters[kOriginal]}), phi3 ? 4096 : config.max_positions, kMaxPositions);
  rope.factor = positive_or(parameters["factor"], 1.0 * config.max_positions / rope.original_max_positions);
  if (name == "longrope" || (phi3 && (name == "su" || name == "yarn"))) {  // Phi-3's first names for it
    read_longrope(parameters, (rope.rotated != 0 ? rope.rotated : config.head_dim) / 2, rope);
  } else if (name == "llama3") {
    read_llama3(parameters, rope);
  } else if (name == "yarn") {
    if (rope.theta <= 1) theta.reject("above 1");
    read_yarn(parameters, rope);
  } else {
    type.refuse("the RoPE types are default, linear, llama3, yarn and longrope");
  }
  return rope;
}

}  // namespace

void read_ropes(const PatchedJson& json, ModelConfig& config) {
  if (config.family == Family::gemma3) {
    config.rope = read_rope(json, false, config);
    config.sliding_rope = read_rope(json, true, config);
    return;  // its max_position_embeddings counts the scaling already
  }
  config.rope = read_rope(json, config.layer_slides[0], config);
  for (const bool slides : config.layer_slides) {
    if (slides != config.layer_slides[0] && read_rope(json, slides, config) != config.rope) {
      json["rope_parameters"].refuse("in this architecture all layers must have the same RoPE");
    }
  }

  const RopeConfig& rope = config.rope;
  if (rope.type != RopeConfig::linear && rope.type != RopeConfig::yarn) return;
  const double scaled =
      rope.factor * (rope.type == RopeConfig::yarn ? rope.original_max_positions : config.max_positions);
  config.max_positions = static_cast<int>(std::clamp<double>(scaled, config.max_positions, kMaxPositions));
}

}  // namespace quire::checkpoint
