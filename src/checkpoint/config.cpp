#include "checkpoint/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <initializer_list>

#include "base/error.h"
#include "checkpoint/json.h"

namespace quire {
namespace {

using checkpoint::Json;
using checkpoint::PatchedJson;

// Far above any real model, and low enough that widths such as (heads + 2 * kv_heads) * head_dim fit an int.
constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxVocab = 1 << 24;
constexpr int kMaxCount = 4096;  // layers, heads and a head's size
constexpr int kMaxPositions = 1 << 30;

constexpr int kDerived = 0;

// What Transformers assumes for an absent key, where the families differ.
struct FamilyDefaults {
  Family family;
  std::string_view architecture, model_type;
  int vocab_size, intermediate_size, kv_heads, head_dim, max_positions;
};

constexpr FamilyDefaults kFamilies[] = {
    {Family::llama, "LlamaForCausalLM", "llama", 32000, 11008, kDerived, kDerived, 2048},
    {Family::mistral, "MistralForCausalLM", "mistral", 32000, 14336, 8, kDerived, 131072},
    {Family::qwen2, "Qwen2ForCausalLM", "qwen2", 151936, 22016, 32, kDerived, 32768},
    {Family::qwen3, "Qwen3ForCausalLM", "qwen3", 151936, 22016, 32, 128, 32768},
};

// The first that is not null; failing that the last, which still knows its name.
Json first_of(std::initializer_list<Json> values) {
  return *std::find_if(values.begin(), values.end() - 1, [](const Json& value) { return static_cast<bool>(value); });
}

int size_or(const Json& value, int fallback, int highest) {
  return value ? static_cast<int>(value.integer(1, highest)) : fallback;
}

double positive(const Json& value, double highest) {
  const double number = value.number();
  if (!(static_cast<float>(std::min(number, highest)) > 0) || number > highest) {
    value.reject(fmt::format("above 0 and at most {}", highest));
  }
  return number;
}

const FamilyDefaults& find_family(const PatchedJson& json) {
  const Json architectures = json["architectures"];
  const Json model_type = json["model_type"];
  std::vector<std::string_view> supported;
  for (const FamilyDefaults& family : kFamilies) {
    if (architectures.empty() && model_type.string("") == family.model_type) return family;
    for (const Json& name : architectures.items()) {
      if (name.string() == family.architecture) return family;
    }
    supported.push_back(family.architecture);
  }
  (architectures.empty() && model_type ? model_type : architectures)
      .refuse(fmt::format("the architectures are {}", fmt::join(supported, ", ")));
}

void read_sizes(const PatchedJson& json, const FamilyDefaults& defaults, ModelConfig& config) {
  config.vocab_size = size_or(json["vocab_size"], defaults.vocab_size, kMaxVocab);
  config.hidden_size = size_or(json["hidden_size"], 4096, kMaxWidth);
  config.intermediate_size = size_or(json["intermediate_size"], defaults.intermediate_size, kMaxWidth);
  config.layers = size_or(json["num_hidden_layers"], 32, kMaxCount);
  config.heads = size_or(json["num_attention_heads"], 32, kMaxCount);
  config.max_positions = size_or(json["max_position_embeddings"], defaults.max_positions, kMaxPositions);

  // Null means one for each query head, even in a family that has a default.
  const bool as_heads = json.has("num_key_value_heads") || defaults.kv_heads == kDerived;
  const Json kv_heads = json["num_key_value_heads"];
  config.kv_heads = size_or(kv_heads, as_heads ? config.heads : defaults.kv_heads, kMaxCount);
  if (config.heads % config.kv_heads != 0) kv_heads.reject(fmt::format("a divisor of the {} heads", config.heads));

  config.head_dim = size_or(json["head_dim"], defaults.head_dim, kMaxCount);
  if (config.head_dim == kDerived) {
    config.head_dim = config.hidden_size / config.heads;
    if (config.hidden_size % config.heads != 0 || config.head_dim % 2 != 0 || config.head_dim > kMaxCount) {
      json["hidden_size"].reject(
          fmt::format("num_attention_heads ({}) times an even head size of at most {}", config.heads, kMaxCount));
    }
  }
  if (config.head_dim % 2 != 0) json["head_dim"].reject("even");
}

std::optional<DType> read_dtype(const PatchedJson& json) {
  const Json value = first_of({json.patch["dtype"], json.patch["torch_dtype"], json["dtype"], json["torch_dtype"]});
  if (!value) return {};
  for (const DType type : {DType::bf16, DType::f16, DType::f32}) {
    if (value.string() == format_as(type)) return type;
  }
  value.refuse("the types are bfloat16, float16 and float32");
}

void read_window(const PatchedJson& json, ModelConfig& config) {
  const bool qwen = config.family == Family::qwen2 || config.family == Family::qwen3;
  const bool enabled = qwen ? json["use_sliding_window"].boolean(false) : config.family == Family::mistral;
  // An absent key has a default; null turns the window off.
  const bool has_window = enabled && (json["sliding_window"] || !json.has("sliding_window"));

  const Json types = json["layer_types"];
  for (const Json& type : types.items()) {
    const bool slides = type.string() == "sliding_attention";
    if (!slides && type.string() != "full_attention") type.refuse("the types are full_attention and sliding_attention");
    if (slides && !has_window) type.reject("full_attention in a model that has no sliding window");
    config.layer_slides.push_back(slides);
  }
  if (types && std::ssize(config.layer_slides) < config.layers) types.reject("a list with an entry for each layer");
  // A longer list is what an override of num_hidden_layers leaves behind.
  config.layer_slides.resize(config.layers);
  if (!types && has_window) {
    const Json full = json["max_window_layers"];
    const int64_t first = !qwen ? 0 : full ? full.integer(0, kMaxPositions) : 28;
    for (int layer = 0; layer < config.layers; ++layer) config.layer_slides[layer] = layer >= first;
  }
  if (std::count(config.layer_slides.begin(), config.layer_slides.end(), true) > 0) {
    config.sliding_window = size_or(json["sliding_window"], 4096, kMaxPositions);
  }
}

// Transformers 4 writes rope_scaling. Transformers 5 writes rope_parameters, perhaps with an entry for each layer type.
Json rope_parameters(const Json& json, std::string_view layer_type) {
  Json all = json["rope_scaling"].empty() ? json["rope_parameters"] : json["rope_scaling"];
  if (!all.has("full_attention") && !all.has("sliding_attention")) return all;
  if (!all[layer_type]) all[layer_type].reject("an object");
  return all[layer_type];
}

RopeConfig read_rope(const PatchedJson& json, std::string_view layer_type, int max_positions) {
  // An override in either spelling beats the file in either, and one that gives no theta keeps the file's.
  const Json patched = rope_parameters(json.patch, layer_type);
  const Json stored = rope_parameters(json.file, layer_type);
  const Json parameters = json.patch.has("rope_scaling") || json.patch.has("rope_parameters") ? patched : stored;
  const auto anywhere = [&](std::string_view key) {
    return first_of({patched[key], json.patch[key], stored[key], json.file[key]});
  };

  RopeConfig rope;
  if (const Json theta = anywhere("rope_theta")) rope.theta = positive(theta, 1e30);
  if (const Json part = anywhere("partial_rotary_factor"); part && part.number() != 1) {
    part.refuse("RoPE must cover the whole head");
  }
  const Json type = first_of({parameters["rope_type"], parameters["type"]});
  if (!type && parameters["factor"]) parameters["rope_type"].reject("given beside a factor");
  if (type.string("default") == "default") return rope;
  if (type.string() != "llama3") type.refuse("the RoPE types are default and llama3");

  rope.type = RopeConfig::llama3;
  rope.factor = positive(parameters["factor"], 1e9);
  rope.low_freq_factor = positive(parameters["low_freq_factor"], 1e9);
  rope.high_freq_factor = positive(parameters["high_freq_factor"], 1e9);
  if (rope.high_freq_factor <= rope.low_freq_factor) parameters["high_freq_factor"].reject("above low_freq_factor");
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  rope.original_max_positions =
      size_or(first_of({json[kOriginal], parameters[kOriginal]}), max_positions, kMaxPositions);
  return rope;
}

}  // namespace

ModelConfig read_model_config(const std::filesystem::path& folder, std::string_view hf_overrides) {
  const PatchedJson json = checkpoint::read_config_json(folder, hf_overrides);
  const FamilyDefaults& defaults = find_family(json);
  if (!json["is_causal"].boolean(true)) json["is_causal"].refuse("attention must be causal");

  ModelConfig config;
  config.family = defaults.family;
  config.architecture = defaults.architecture;
  config.model_type = json["model_type"].string(defaults.model_type);
  read_sizes(json, defaults, config);
  config.eps = static_cast<float>(json["rms_norm_eps"] ? positive(json["rms_norm_eps"], 1) : 1e-6);
  config.activation = json["hidden_act"].string("silu");
  config.dtype = read_dtype(json);
  config.tie_word_embeddings = json["tie_word_embeddings"].boolean(false);

  const bool llama = config.family == Family::llama;
  config.out_bias = (llama || config.family == Family::qwen3) && json["attention_bias"].boolean(false);
  config.qkv_bias = config.out_bias || config.family == Family::qwen2;
  config.mlp_bias = llama && json["mlp_bias"].boolean(false);

  read_window(json, config);
  for (int layer = 0; layer < config.layers; ++layer) {
    const RopeConfig rope =
        read_rope(json, config.layer_slides[layer] ? "sliding_attention" : "full_attention", config.max_positions);
    if (layer > 0 && rope != config.rope) json["rope_parameters"].refuse("all layers must have the same RoPE");
    config.rope = rope;
  }
  return config;
}

}  // namespace quire
