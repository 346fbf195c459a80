#include "checkpoint/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/config_experts.h"
#include "checkpoint/config_rope.h"
#include "checkpoint/config_values.h"

namespace quire {
namespace {

using namespace checkpoint;

constexpr int kDerived = 0;

// What a family calls the keys that every model has.
struct Keys {
  std::string_view hidden_size = "hidden_size";
  std::string_view intermediate_size = "intermediate_size";
  std::string_view layers = "num_hidden_layers";
  std::string_view heads = "num_attention_heads";
  std::string_view max_positions = "max_position_embeddings";
  std::string_view eps = "rms_norm_eps";  // empty: it is fixed
  std::string_view activation = "hidden_act";
};

constexpr Keys kGemmaKeys{.activation = "hidden_activation"};
constexpr Keys kGpt2Keys{
    "n_embd", "n_inner", "n_layer", "n_head", "n_positions", "layer_norm_epsilon", "activation_function"};
constexpr Keys kOptKeys{.intermediate_size = "ffn_dim", .eps = "", .activation = "activation_function"};

// What Transformers assumes for an absent key, where the families differ.
struct FamilyDefaults {
  Family family;
  std::string_view architecture, model_type;
  int vocab_size, intermediate_size, kv_heads, head_dim, max_positions;
  int hidden_size = 4096, layers = 32, heads = 32;
  double eps = 1e-6;
  std::string_view activation = "silu";
  bool tied = false;
  Keys keys = {};
};

constexpr std::string_view kGemmaGelu = "gelu_pytorch_tanh";
constexpr FamilyDefaults kFamilies[] = {
    {Family::llama, "LlamaForCausalLM", "llama", 32000, 11008, kDerived, kDerived, 2048},
    {Family::mistral, "MistralForCausalLM", "mistral", 32000, 14336, 8, kDerived, 131072},
    {Family::qwen2, "Qwen2ForCausalLM", "qwen2", 151936, 22016, 32, kDerived, 32768},
    {Family::qwen3, "Qwen3ForCausalLM", "qwen3", 151936, 22016, 32, 128, 32768},
    {Family::granite, "GraniteForCausalLM", "granite", 32000, 11008, kDerived, kDerived, 2048},
    {Family::phi3, "Phi3ForCausalLM", "phi3", 32064, 8192, kDerived, kDerived, 4096, 3072, 32, 32, 1e-5},
    {Family::gemma2, "Gemma2ForCausalLM", "gemma2", 256000, 9216, 4, 256, 8192, 2304, 26, 8, 1e-6, kGemmaGelu, true,
     kGemmaKeys},
    {Family::gemma3, "Gemma3ForCausalLM", "gemma3_text", 262208, 9216, 4, 256, 131072, 2304, 26, 8, 1e-6, kGemmaGelu,
     true, kGemmaKeys},
    {Family::gemma3, "Gemma3ForConditionalGeneration", "gemma3", 262208, 9216, 4, 256, 131072, 2304, 26, 8, 1e-6,
     kGemmaGelu, true, kGemmaKeys},
    {Family::gpt2, "GPT2LMHeadModel", "gpt2", 50257, kDerived, kDerived, kDerived, 1024, 768, 12, 12, 1e-5, "gelu_new",
     true, kGpt2Keys},
    {Family::opt, "OPTForCausalLM", "opt", 50272, 3072, kDerived, kDerived, 2048, 768, 12, 12, 1e-5, "relu", true,
     kOptKeys},
    {Family::mixtral, "MixtralForCausalLM", "mixtral", 32000, 14336, 8, kDerived, 131072, 4096, 32, 32, 1e-5},
    {Family::qwen2_moe, "Qwen2MoeForCausalLM", "qwen2_moe", 151936, 5632, 16, kDerived, 32768, 2048, 24, 16},
    {Family::qwen3_moe, "Qwen3MoeForCausalLM", "qwen3_moe", 151936, 6144, 4, kDerived, 32768, 2048, 24, 32},
    {Family::granite_moe, "GraniteMoeForCausalLM", "granitemoe", 32000, 11008, kDerived, kDerived, 2048},
};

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

// The language model's part of a file that describes an image encoder too. Overrides may be given at either level.
PatchedJson text_part(const PatchedJson& json) {
  if (!json.patch.has("text_config")) return {json.file["text_config"], json.patch};
  if (json.patch.members().size() > 1) json.patch.refuse("give all of the overrides inside text_config, or none");
  return {json.file["text_config"], json.patch["text_config"]};
}

void read_sizes(const PatchedJson& json, const FamilyDefaults& defaults, ModelConfig& config) {
  const Keys& keys = defaults.keys;
  // Transformers takes the usual name in any family, and prefers it.
  const auto size = [&](std::string_view Keys::* key) { return first_of({json[Keys().*key], json[keys.*key]}); };
  config.vocab_size = size_or(json["vocab_size"], defaults.vocab_size, kMaxVocab);
  config.hidden_size = size_or(size(&Keys::hidden_size), defaults.hidden_size, kMaxWidth);
  config.intermediate_size = size_or(json[keys.intermediate_size], defaults.intermediate_size, kMaxWidth);
  if (config.intermediate_size == kDerived) config.intermediate_size = 4 * config.hidden_size;
  config.layers = size_or(size(&Keys::layers), defaults.layers, kMaxCount);
  config.heads = size_or(size(&Keys::heads), defaults.heads, kMaxCount);
  config.max_positions = size_or(size(&Keys::max_positions), defaults.max_positions, kMaxPositions);

  // Null means one for each query head, even in a family that has a default.
  const bool as_heads = json.has("num_key_value_heads") || defaults.kv_heads == kDerived;
  const Json kv_heads = json["num_key_value_heads"];
  config.kv_heads = size_or(kv_heads, as_heads ? config.heads : defaults.kv_heads, kMaxCount);
  if (config.heads % config.kv_heads != 0) kv_heads.reject(fmt::format("a divisor of the {} heads", config.heads));

  config.head_dim = size_or(json["head_dim"], defaults.head_dim, kMaxCount);
  if (config.head_dim == kDerived) {
    config.head_dim = config.hidden_size / config.heads;
    if (config.hidden_size % config.heads != 0 || config.head_dim % 2 != 0 || config.head_dim > kMaxCount) {
      size(&Keys::hidden_size)
          .reject(fmt::format("{} ({}) times an even head size of at most {}", keys.heads, config.heads, kMaxCount));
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

bool window_enabled(const PatchedJson& json, Family family) {
  switch (family) {
    case Family::qwen2:
    case Family::qwen3:
    case Family::qwen2_moe:
    case Family::qwen3_moe: return json["use_sliding_window"].boolean(false);
    case Family::mistral:
    case Family::gemma2:
    case Family::gemma3: return true;
    case Family::phi3:
    case Family::mixtral: return static_cast<bool>(json["sliding_window"]);
    default: return false;
  }
}

// In a model that has a window, but no layer_types.
bool slides_by_default(const PatchedJson& json, Family family, int layer) {
  const auto bound = [&] {
    return json["max_window_layers"] ? json["max_window_layers"].integer(0, kMaxPositions) : 28;
  };
  switch (family) {
    case Family::gemma2: return layer % 2 == 0;
    case Family::gemma3: return (layer + 1) % size_or(json["sliding_window_pattern"], 6, kMaxCount) != 0;
    case Family::qwen2:
    case Family::qwen3: return layer >= bound();
    case Family::qwen2_moe: return layer % 2 == 0 && layer < bound();
    default: return true;
  }
}

void read_window(const PatchedJson& json, ModelConfig& config) {
  // An absent key has a default; null turns the window off.
  const bool has_window =
      window_enabled(json, config.family) && (json["sliding_window"] || !json.has("sliding_window"));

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
  for (int layer = 0; layer < config.layers && has_window && !types; ++layer) {
    config.layer_slides[layer] = slides_by_default(json, config.family, layer);
  }
  if (std::count(config.layer_slides.begin(), config.layer_slides.end(), true) > 0) {
    config.sliding_window = size_or(json["sliding_window"], 4096, kMaxPositions);
  }
}

void read_gemma(const PatchedJson& json, ModelConfig& config) {
  const bool second = config.family == Family::gemma2;
  // An absent cap has a default; null turns it off.
  const auto cap = [&](std::string_view key, double usual) {
    return static_cast<float>(positive_or(json[key], second && !json.has(key) ? usual : 0));
  };
  config.attention_cap = cap("attn_logit_softcapping", 50);
  config.logit_cap = cap("final_logit_softcapping", 30);
  config.attention_scale = static_cast<float>(1 / std::sqrt(positive_or(json["query_pre_attn_scalar"], 256)));
  config.embedding_multiplier = std::sqrt(config.hidden_size);
  config.qkv_bias = config.out_bias = json["attention_bias"].boolean(false);
  if (!second && config.attention_cap != 0) json["attn_logit_softcapping"].refuse("Gemma 3 does not cap its scores");
  if (const Json both = json["use_bidirectional_attention"]; both.boolean(false))
    both.refuse("attention must be causal");
}

void read_granite(const PatchedJson& json, ModelConfig& config) {
  config.attention_scale = static_cast<float>(positive_or(json["attention_multiplier"], 1));
  config.embedding_multiplier = positive_or(json["embedding_multiplier"], 1);
  config.residual_multiplier = positive_or(json["residual_multiplier"], 1);
  config.logit_divisor = positive_or(json["logits_scaling"], 1);
}

void read_gpt2(const PatchedJson& json, ModelConfig& config) {
  config.qkv_bias = config.out_bias = config.mlp_bias = true;
  if (!json["scale_attn_weights"].boolean(true)) config.attention_scale = 1;
  config.scale_by_layer = json["scale_attn_by_inverse_layer_idx"].boolean(false);
  if (const Json cross = json["add_cross_attention"]; cross.boolean(false)) cross.refuse("there is no encoder");
}

void read_opt(const PatchedJson& json, ModelConfig& config) {
  config.qkv_bias = config.out_bias = config.mlp_bias = json["enable_bias"].boolean(true);
  const auto require = [&](std::string_view key, bool value, std::string_view reason) {
    if (json[key].boolean(value) != value) json[key].refuse(reason);
  };
  require("do_layer_norm_before", true, "each norm must come before its layer, as in every OPT but OPT-350m");
  require("_remove_final_layer_norm", false, "the model must end in a norm");
  require("layer_norm_elementwise_affine", true, "each norm must have weights");
  if (const Json width = json["word_embed_proj_dim"];
      size_or(width, config.hidden_size, kMaxWidth) != config.hidden_size) {
    width.refuse("it must equal hidden_size, as in every OPT but OPT-350m");
  }
}

// The keys that only some families have.
void read_own_keys(const PatchedJson& json, ModelConfig& config) {
  switch (config.family) {
    case Family::granite: read_granite(json, config); [[fallthrough]];
    case Family::llama: config.mlp_bias = json["mlp_bias"].boolean(false); [[fallthrough]];
    case Family::qwen3: config.qkv_bias = config.out_bias = json["attention_bias"].boolean(false); break;
    case Family::qwen2: config.qkv_bias = true; break;
    case Family::gemma2:
    case Family::gemma3: read_gemma(json, config); break;
    case Family::gpt2: read_gpt2(json, config); break;
    case Family::opt: read_opt(json, config); break;
    case Family::granite_moe: read_granite(json, config); [[fallthrough]];
    case Family::qwen3_moe: config.qkv_bias = config.out_bias = json["attention_bias"].boolean(false); [[fallthrough]];
    case Family::mixtral: config.experts = read_experts(json, config); break;
    case Family::qwen2_moe:
      config.qkv_bias = json["qkv_bias"].boolean(true);
      config.experts = read_experts(json, config);
      break;
    case Family::mistral:
    case Family::phi3: break;
  }
}

}  // namespace

ModelConfig read_model_config(const std::filesystem::path& folder, std::string_view hf_overrides) {
  const PatchedJson whole = read_config_json(folder, hf_overrides);
  const FamilyDefaults& defaults = find_family(whole);
  const PatchedJson json = defaults.model_type == "gemma3" ? text_part(whole) : whole;
  if (!json["is_causal"].boolean(true)) json["is_causal"].refuse("attention must be causal");

  ModelConfig config;
  config.family = defaults.family;
  config.architecture = defaults.architecture;
  config.model_type = whole["model_type"].string(defaults.model_type);
  read_sizes(json, defaults, config);
  const Keys& keys = defaults.keys;
  config.eps = static_cast<float>(positive_or(keys.eps.empty() ? Json() : json[keys.eps], defaults.eps, 1));
  config.activation = json[keys.activation].string(defaults.activation);
  config.dtype = read_dtype(whole);
  if (!config.dtype) config.dtype = read_dtype(json);
  config.tie_word_embeddings = whole["tie_word_embeddings"].boolean(defaults.tied);
  read_own_keys(json, config);
  read_window(json, config);
  if (config.family == Family::gpt2 || config.family == Family::opt) {
    config.rope.type = RopeConfig::none;
  } else {
    read_ropes(json, config);
  }
  return config;
}

}  // namespace quire
