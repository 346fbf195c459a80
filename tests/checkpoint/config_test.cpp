#include "checkpoint/config.h"

#include "checkpoint/folder.h"

namespace quire {
namespace {

class Config : public FolderTest {
 protected:
  ModelConfig read(std::string_view members, std::string_view type = "llama", std::string_view overrides = {}) const {
    write_config(members, type);
    return read_model_config(folder_, overrides);
  }
};

const std::string kLlama3 =
    R"("factor": 8.0, "low_freq_factor": 2, "high_freq_factor": 5, "original_max_position_embeddings": 8192)";
const std::string kOldRope = R"("rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", )" + kLlama3 + "}";
const std::string kNewParameters = R"({"rope_theta": 5e5, "rope_type": "llama3", )" + kLlama3 + "}";
const std::string kNewRope = R"("rope_parameters": )" + kNewParameters;
const RopeConfig kScaled{RopeConfig::llama3, 5e5, 8, 2, 5, 8192};

TEST_F(Config, M3_EverySpellingOfRopeReadsAlike) {
  EXPECT_EQ(read(kOldRope).rope, kScaled);
  EXPECT_EQ(read(kNewRope), read(kOldRope));
  EXPECT_EQ(read(R"("rope_theta": 5e5, "rope_scaling": {"type": "llama3", )" + kLlama3 + "}").rope, kScaled);
  EXPECT_EQ(read(R"("rope_parameters": {"full_attention": )" + kNewParameters + "}").rope, kScaled);
  EXPECT_EQ(read(R"("rope_theta": 1, "rope_scaling": null, )" + kNewRope).rope, kScaled);
  EXPECT_EQ(read(R"("rope_parameters": {"rope_type": "default", "rope_theta": 7})").rope, RopeConfig{.theta = 7});
  EXPECT_EQ(read(R"("rope_theta": 7, "partial_rotary_factor": 1.0)").rope, RopeConfig{.theta = 7});
}

TEST_F(Config, M3_AnOverrideInOneSpellingBeatsTheFileInTheOther) {
  for (const std::string& file : {kOldRope, kNewRope}) {
    EXPECT_EQ(read(file, "llama", R"({"rope_theta": 9})").rope.theta, 9);
    EXPECT_EQ(read(file, "llama", R"({"rope_theta": 9})").rope.factor, 8);
    EXPECT_EQ(read(file, "llama", R"({"rope_scaling": null})").rope, RopeConfig{.theta = 5e5});
    EXPECT_EQ(read(file, "llama", R"({"rope_parameters": {"rope_theta": 9}})").rope, RopeConfig{.theta = 9});
  }
  const std::string scaling = R"({"rope_scaling": {"rope_type": "llama3", )" + kLlama3 + "}}";
  EXPECT_EQ(read(R"("rope_parameters": {"rope_theta": 5e5})", "llama", scaling).rope, kScaled);
}

TEST_F(Config, M3_OtherRopesAreRefused) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("rope_scaling": {"type": "dynamic", "factor": 4})", R"(rope_scaling.type = "dynamic" is not supported)"},
      {R"("rope_parameters": {"rope_type": "linear"})", "rope_parameters.factor must be a number"},
      {R"("rope_scaling": {"type": "longrope", "short_factor": [1]})", "short_factor must be a list of 64 numbers"},
      {R"("rope_scaling": {"type": "yarn", "beta_fast": 0.5})", "beta_fast must be at least beta_slow"},
      {R"("rope_scaling": {"type": "yarn", "extrapolation_factor": 2})", "extrapolation_factor = 2 is not supported"},
      {R"("rope_scaling": {"factor": 4})", "rope_scaling.rope_type must be given"},
      {R"("rope_scaling": {"rope_type": "llama3"})", "rope_scaling.factor must be a number, but is absent"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor = 0.5 is not supported"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor = 0.5 is not supported"},
      {R"("rope_parameters": {"sliding_attention": {}})", "rope_parameters.full_attention must be"},
      {R"("use_sliding_window": true, "rope_parameters": {"full_attention": {"rope_theta": 1}, "sliding_attention": {}})",
       "all layers must have the same RoPE"},
  };
  for (const auto& test : cases) expect_error([&] { read(test.first, "qwen3"); }, test.second);
}

TEST_F(Config, ScalingLengthensTheContext) {
  const char* yarn =
      R"({"rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}})";
  EXPECT_EQ(read(R"("max_position_embeddings": 40960)", "qwen3", yarn).max_positions, 131072);
  const char* linear = R"("max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 8})";
  EXPECT_EQ(read(linear).max_positions, 32768);
  EXPECT_EQ(read(linear, "gemma3_text").max_positions, 4096);
}

TEST_F(Config, OverridesReachGemma3sTextModelFromEitherLevel) {
  const char* file = R"("text_config": {"num_hidden_layers": 7, "sliding_window": 9})";
  EXPECT_EQ(read(file, "gemma3").layers, 7);
  const ModelConfig config = read(file, "gemma3", R"({"num_hidden_layers": 3})");
  EXPECT_TRUE(config.layers == 3 && config.sliding_window == 9);
  EXPECT_EQ(read(file, "gemma3", R"({"text_config": {"num_hidden_layers": 3}})"), config);
  expect_error([&] { read(file, "gemma3", R"({"text_config": {}, "head_dim": 64})"); }, "inside text_config, or none");
}

TEST_F(Config, EachFamilyHasItsBiases) {
  const auto biases = [&](const char* type, const char* members) {
    const ModelConfig config = read(members, type);
    return fmt::format("{:d}{:d}{:d}", config.qkv_bias, config.out_bias, config.mlp_bias);
  };
  const char* all = R"("attention_bias": true, "mlp_bias": true)";
  EXPECT_EQ(biases("llama", ""), "000");
  EXPECT_EQ(biases("llama", all), "111");
  EXPECT_EQ(biases("mistral", all), "000");
  EXPECT_EQ(biases("qwen2", ""), "100");
  EXPECT_EQ(biases("qwen2", all), "100");
  EXPECT_EQ(biases("qwen3", ""), "000");
  EXPECT_EQ(biases("qwen3", all), "110");
}

TEST_F(Config, AWindowThatNoLayerUsesDoesNotCount) {
  EXPECT_FALSE(read(R"("sliding_window": 8, "max_window_layers": 0)", "qwen2").sliding_window);
  EXPECT_FALSE(read(R"("use_sliding_window": true, "max_window_layers": 32)", "qwen2").sliding_window);
  EXPECT_EQ(read(R"("use_sliding_window": true, "max_window_layers": 31)", "qwen2").sliding_window, 4096);
}

TEST_F(Config, TheTypeHasTwoSpellings) {
  EXPECT_FALSE(read("").dtype);
  EXPECT_EQ(read(R"("torch_dtype": "float16")").dtype, DType::f16);
  EXPECT_EQ(read(R"("torch_dtype": "float16", "dtype": "bfloat16")").dtype, DType::bf16);
  EXPECT_EQ(read(R"("dtype": "bfloat16")", "llama", R"({"torch_dtype": "float32"})").dtype, DType::f32);
}

TEST_F(Config, AnUnknownArchitectureIsTheFirstComplaint) {
  expect_error([&] { read(R"("architectures": ["LlamaModel"])"); }, R"(["LlamaModel"] is not supported)");
  expect_error([&] { read(R"("hidden_size": [1], "limit": [0, Infinity], "note": "\"NaN")", "mamba2"); },
               R"(model_type = "mamba2" is not supported: the architectures are LlamaForCausalLM, )");
  EXPECT_EQ(read("", "other", R"({"architectures": ["Other", "Qwen3ForCausalLM"]})").family, Family::qwen3);
}

TEST_F(Config, ABadValueIsNamed) {
  for (const char* key : {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
                          "num_key_value_heads", "head_dim", "max_position_embeddings", "sliding_window"}) {
    for (const char* value : {"0", "-1", "1.5", "4294967297", "1e300", "\"8\"", "true", "[8]", "NaN"}) {
      expect_error([&] { read(fmt::format(R"("{}": {})", key, value), "mistral"); }, fmt::format("{} must be", key));
    }
  }
  const std::pair<const char*, const char*> cases[] = {
      {R"("num_key_value_heads": 5)", "num_key_value_heads must be a divisor of the 32 heads, but is 5"},
      {R"("hidden_size": 100)", "hidden_size must be num_attention_heads"},
      {R"("head_dim": 63)", "head_dim must be even"},
      {R"("rms_norm_eps": 0)", "rms_norm_eps must be above 0"},
      {R"("rope_theta": -1)", "rope_theta must be above 0"},
      {R"("rope_scaling": 2)", "rope_scaling must be an object"},
      {R"("tie_word_embeddings": "false")", "tie_word_embeddings must be true or false"},
      {R"("dtype": "int8")", R"(dtype = "int8" is not supported)"},
      {R"("is_causal": false)", "is_causal = false is not supported"},
      {R"("layer_types": ["full_attention"])", "an entry for each layer"},
      {R"("layer_types": ["linear_attention"])", R"(layer_types[0] = "linear_attention" is not supported)"},
      {R"("layer_types": ["sliding_attention"])", "has no sliding window"},
      {"oops", "config.json is not valid JSON"},
  };
  for (const auto& test : cases) expect_error([&] { read(test.first); }, test.second);
  expect_error([&] { read("", "llama", R"({"vocab_size": 0})"); }, "--hf-overrides: vocab_size must be");
  expect_error([&] { read("", "llama", "[]"); }, "--hf-overrides must be a JSON object");
}

class Generation : public FolderTest {
 protected:
  Generation() {
    write_config(R"("eos_token_id": 9)");
    write(
        "generation_config.json",
        R"({"eos_token_id": [7, 3], "temperature": 0.5, "top_k": 20, "max_new_tokens": 64, "repetition_penalty": 1})");
  }

  GenerationConfig read(const GenerationOptions& options = {}) const {
    return read_generation_config(folder_, options);
  }
};

using Ids = std::vector<int32_t>;

TEST_F(Generation, T7_EosIdsAreAUnionThatOverridesKeep) {
  EXPECT_EQ(read().eos_ids, (Ids{3, 7, 9}));
  EXPECT_EQ(read({.source = "vllm"}).eos_ids, (Ids{3, 7, 9}));
  EXPECT_EQ(read({.overrides = R"({"temperature": 0})"}).eos_ids, (Ids{3, 7, 9}));
  EXPECT_EQ(read({.overrides = R"({"eos_token_id": [1, 7]})"}).eos_ids, (Ids{1, 3, 7, 9}));
  EXPECT_EQ(read({.overrides = R"({"eos_token_id": null})"}).eos_ids, (Ids{3, 7, 9}));
  std::filesystem::remove(folder_ / "generation_config.json");
  EXPECT_EQ(read().eos_ids, Ids{9});
}

TEST_F(Generation, SamplingDefaultsComeFromTheOverrideAndThenTheFile) {
  const GenerationConfig own = read();
  EXPECT_TRUE(own.temperature == 0.5F && own.top_k == 20 && !own.top_p && !own.repetition_penalty);
  EXPECT_TRUE(own.max_new_tokens == 64 && !own.max_new_tokens_is_cap);
  const GenerationConfig patched = read({.overrides = R"({"top_k": -1, "min_p": 0.25, "max_new_tokens": 8})"});
  EXPECT_TRUE(patched.temperature == 0.5F && patched.top_k == 0 && patched.min_p == 0.25F);
  EXPECT_TRUE(patched.max_new_tokens == 8 && patched.max_new_tokens_is_cap);
  EXPECT_FALSE(read({.source = "vllm"}).temperature);

  std::filesystem::create_directory(folder_ / "other");
  write("other/generation_config.json", R"({"eos_token_id": 1, "max_new_tokens": 5})");
  const GenerationConfig named = read({.source = folder_ / "other"});
  EXPECT_TRUE(!named.temperature && named.max_new_tokens == 5 && named.max_new_tokens_is_cap);
  EXPECT_EQ(named.eos_ids, (Ids{1, 3, 7, 9}));
}

TEST_F(Generation, ABadValueIsNamed) {
  expect_error([&] { read({.overrides = R"({"top_p": 0})"}); }, "top_p must be above 0 and at most 1");
  expect_error([&] { read({.overrides = R"({"temperature": -1})"}); }, "temperature must be at least 0");
  expect_error([&] { read({.overrides = R"({"eos_token_id": ["2"]})"}); }, "eos_token_id[0] must be");
  expect_error([&] { read({.overrides = R"({"num_beams": 4})"}); }, "num_beams = 4 is not supported");
  expect_error([&] { read({.source = folder_ / "absent"}); }, "absent/generation_config.json");
}

}  // namespace
}  // namespace quire
