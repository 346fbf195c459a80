#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"

namespace quire {

struct RopeConfig {
  enum Type : uint8_t { plain, llama3, linear, yarn, longrope, none };  // `plain` is config.json's "default"
  Type type = plain;
  double theta = 10000;
  double factor = 1;
  // llama3 and yarn: pairs that turn fewer times than the first in the original context slow down by `factor`, and
  // those that turn more times than the second stay.
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int original_max_positions = 0;
  bool truncate = true;  // yarn: those two bounds are rounded outward to whole pairs
  // longrope: each pair's divisor, for a context within the original one and for a longer one
  std::vector<double> short_factors;
  std::vector<double> long_factors;
  double gain = 1;  // multiplies the channels that turn, in queries and in keys
  int rotated = 0;  // how many of a head's channels turn, if not all; even

  bool operator==(const RopeConfig&) const = default;
};

struct ExpertsConfig {
  int count = 0;
  int top_k = 0;  // how many a token picks
  int width = 0;
  int shared_width = 0;      // of an expert that every token takes too; 0 is none
  bool normalize = true;     // the weights of a token's picks add up to 1
  std::vector<bool> layers;  // which have experts in place of an MLP; empty in a family without any

  bool operator==(const ExpertsConfig&) const = default;
};

enum class Family : uint8_t {
  llama,
  mistral,
  qwen2,
  qwen3,
  granite,
  phi3,
  gemma2,
  gemma3,
  gpt2,
  opt,
  mixtral,
  qwen2_moe,
  qwen3_moe,
  granite_moe
};

// config.json, checked, with Transformers' defaults for the family filled in. Every size is positive.
struct ModelConfig {
  Family family = Family::llama;
  std::string architecture;  // "LlamaForCausalLM"
  std::string model_type;    // "llama"
  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;       // divides `heads`
  int head_dim = 0;       // even
  int max_positions = 0;  // with what linear or YaRN scaling adds
  float eps = 0;
  std::string activation;      // as the file spells it, such as "silu"; the model refuses one that it lacks
  std::optional<DType> dtype;  // f32, f16 or bf16; empty if the file does not say
  bool tie_word_embeddings = false;
  bool qkv_bias = false;  // always for Qwen2
  bool out_bias = false;  // o_proj
  bool mlp_bias = false;
  std::optional<int> sliding_window;       // set only if some layer uses it
  std::vector<bool> layer_slides;          // [layers]
  RopeConfig rope;                         // of type `none` if positions are learned
  std::optional<RopeConfig> sliding_rope;  // if the layers with a window have their own
  std::optional<float> attention_scale;    // empty: 1 / sqrt(head_dim)
  bool scale_by_layer = false;             // that is divided by the layer's number, counted from 1
  float attention_cap = 0;                 // soft caps; 0 is none
  float logit_cap = 0;
  double embedding_multiplier = 1;
  double residual_multiplier = 1;  // on what attention and the MLP add
  double logit_divisor = 1;
  ExpertsConfig experts;

  bool operator==(const ModelConfig&) const = default;
};

// `hf_overrides` is empty or a JSON object. Each of its keys replaces that of config.json.
ModelConfig read_model_config(const std::filesystem::path& folder, std::string_view hf_overrides = {});

// How the model's publisher, or the operator, wants it sampled. An empty value leaves the API's default.
struct GenerationConfig {
  std::vector<int32_t> eos_ids;  // sorted; from every source but the tokenizer, whose own EOS the caller adds
  std::optional<float> temperature;
  std::optional<int> top_k;  // 0 is off
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;  // empty also when it is 1, which changes nothing
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<bool> skip_special_tokens;
  std::optional<int> max_new_tokens;
  bool max_new_tokens_is_cap = false;  // the operator set it, so it binds requests; otherwise it is only a default
};

struct GenerationOptions {
  // --generation-config: "auto" is the model's file, "vllm" takes only its EOS ids, and anything else is a folder.
  std::string source = "auto";
  std::string overrides;     // --override-generation-config: empty or a JSON object; it can add EOS ids, never drop one
  std::string hf_overrides;  // as for read_model_config
};

// From config.json and generation_config.json, which may be absent.
GenerationConfig read_generation_config(const std::filesystem::path& folder, const GenerationOptions& options = {});

}  // namespace quire
