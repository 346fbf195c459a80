#include "app/command_line.h"

#include <gtest/gtest.h>

#include "app/flag_values.h"

namespace quire {
namespace {

Command parse(std::string_view line, const Environment& environment = {}) {
  return parse_command_line(split_words(line), environment);
}

ServeOptions parse_serve(const std::string& flags, const Environment& environment = {}) {
  return std::get<ServeOptions>(parse("serve m " + flags, environment).action);
}

PerplexityOptions parse_perplexity(const std::string& flags, const Environment& environment = {}) {
  return std::get<PerplexityOptions>(parse("perplexity m text " + flags, environment).action);
}

void expect_refusal(const std::string& line, const std::string& cause, const Environment& environment = {}) {
  try {
    parse(line, environment);
    ADD_FAILURE() << line << ": accepted";
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(cause), std::string_view::npos) << line << ": " << error.what();
  }
}

TEST(CommandLine, EveryFlagReachesItsField) {
  const auto [source, model, server, seed, generation_config, overrides, chat_template] = parse_serve(
      "--tokenizer t --revision r --tokenizer-revision tr --download-dir d --hf-token k --hf-overrides '{\"a_b\": "
      "1.5}' "
      "--device cpu --dtype half -q fp8 --kv-cache-dtype fp8 --enforce-eager --max-model-len 100 "
      "--gpu-memory-utilization 0.5 --kv-cache-memory-bytes 5G --num-gpu-blocks-override 7 --block-size 16 "
      "--max-num-seqs 3 --max-num-batched-tokens 8k --no-enable-prefix-caching --no-enable-chunked-prefill "
      "--no-async-scheduling --host ::1 --port 9095 --served-model-name a b --enable-prompt-tokens-details "
      "--disable-uvicorn-access-log --seed 9 --max-logprobs -1 --generation-config vllm "
      "--override-generation-config {} --chat-template '[INST]a,b[/INST]'");
  EXPECT_EQ(std::tie(source.model, source.tokenizer, source.revision, source.tokenizer_revision),
            std::make_tuple("m", "t", "r", "tr"));
  EXPECT_EQ(std::tie(source.download_dir, source.hf_token, source.hf_overrides),
            std::make_tuple("d", "k", R"({"a_b": 1.5})"));
  EXPECT_TRUE(model.device == Device::cpu && model.dtype == DType::f16 && model.kv_cache_dtype == DType::e4m3);
  EXPECT_TRUE(model.quantization == "fp8" && model.enforce_eager && model.max_model_len == 100);
  EXPECT_TRUE(model.gpu_memory_utilization == 0.5 && model.kv_cache_memory_bytes == int64_t{5} << 30);
  EXPECT_TRUE(model.num_gpu_blocks_override == 7 && model.block_size == 16 && model.max_num_seqs == 3);
  EXPECT_TRUE(model.max_num_batched_tokens == 8000 && model.max_logprobs == -1);
  EXPECT_FALSE(model.enable_prefix_caching || model.enable_chunked_prefill || model.async_scheduling);
  EXPECT_TRUE(server.host == "::1" && server.port == 9095 && server.model == "m");
  EXPECT_EQ(server.model_names, (std::vector<std::string>{"a", "b"}));
  EXPECT_TRUE(server.reply.prompt_tokens_details && !server.access_log);
  EXPECT_TRUE(seed == 9 && generation_config == "vllm" && overrides == "{}" && chat_template == "[INST]a,b[/INST]");
}

TEST(CommandLine, SpellingsAreVllms) {
  EXPECT_EQ(std::get<ServeOptions>(parse("serve --model a_b/c.d").action).source.model, "a_b/c.d");
  EXPECT_EQ(parse_serve("--max_model_len=8K").model.max_model_len, 8192);
  EXPECT_EQ(parse_serve("--max-model-len 25.6k").model.max_model_len, 25600);
  EXPECT_EQ(parse_serve("--max-model-len -1").model.max_model_len, ModelOptions::kLongestThatFits);
  EXPECT_EQ(parse_serve("--max-model-len auto").model.max_model_len, ModelOptions::kLongestThatFits);
  EXPECT_EQ(parse_serve("-q=fp8").model.quantization, "fp8");
  EXPECT_EQ(parse_serve("--revision=a_b=c").source.revision, "a_b=c");
  EXPECT_EQ(parse_serve("--host= --port 1").server.port, 1);
  EXPECT_EQ(parse_serve("--chat-template '- a_b. c'").chat_template, "- a_b. c");
  EXPECT_EQ(parse_serve("--hf-token --port 1").source.hf_token, "");
  EXPECT_TRUE(parse_serve("--uvicorn-log-level info").server.access_log);
  EXPECT_FALSE(parse_serve("--uvicorn-log-level warning").server.access_log);
}

TEST(CommandLine, TheLastRepeatWins) {
  EXPECT_EQ(parse_serve("--port 1 --port=2").server.port, 2);
  EXPECT_FALSE(parse_serve("--dtype half --dtype auto").model.dtype);
  EXPECT_EQ(parse_serve("-q fp8 --quantization None").model.quantization, "");
  EXPECT_FALSE(parse_serve("--enforce-eager --enforce-eager --no_enforce_eager").model.enforce_eager);
  EXPECT_TRUE(parse_serve("--no-async-scheduling --async-scheduling").model.async_scheduling);
  EXPECT_EQ(parse_serve("--served-model-name a b --served-model-name c").server.model_names,
            std::vector<std::string>{"c"});
  EXPECT_NO_THROW(parse_serve("-tp 2 --tensor_parallel_size 1 --enable-lora --no-enable-lora"));
  expect_refusal("serve m --tensor-parallel-size 1 -tp 2", "--tensor-parallel-size 2 is not supported");
}

TEST(CommandLine, BadValuesAreRefusedByName) {
  for (const std::string flag :
       {"--kv-cache-dtype fp8_e5m2", "--quantization awq", "--dtype int8", "--device tpu", "--port 65536", "--port 8x",
        "--max-model-len 0", "--max-model-len 1.5K", "--max-model-len 4G", "--max-model-len k", "--max-model-len nank",
        "--kv-cache-memory-bytes 9999999999T", "--gpu-memory-utilization 0", "--gpu-memory-utilization 1.1",
        "--gpu-memory-utilization nan", "--max-num-seqs -4", "--block-size 0", "--max-logprobs -2"}) {
    const std::vector<std::string> words = split_words(flag);
    expect_refusal("serve m " + flag, fmt::format("{}: '{}'", words[0], words[1]));
  }
}

TEST(CommandLine, UnbuiltFeaturesAreRefusedByName) {
  for (const std::string flag :
       {"--api-key a b", "--enable-lora", "--lora-modules a=b c=d", "--speculative-config {}", "--config f.yaml",
        "--ssl-keyfile k", "--load-format dummy", "--tool-call-parser hermes", "--scheduling-policy priority",
        "--tokenizer-mode mistral", "--allowed-origins '[\"*\"]'", "--cpu-offload-gb 4", "--hf-overrides.rope_theta 1",
        "-cc.mode 3", "--structured-outputs-config '{\"disable_any_whitespace\": true}'"}) {
    expect_refusal("serve m " + flag, split_words(flag)[0]);
    expect_refusal("serve m " + flag, "is not supported");
  }
  expect_refusal("serve m --api-key secret", "--api-key is not supported");
  expect_refusal("serve m --api-key=", "--api-key is not supported");
}

TEST(CommandLine, MistakesAreNamed) {
  expect_refusal("", "name a command");
  expect_refusal("chat", "unknown command 'chat'");
  expect_refusal("serve", "--model is required");
  expect_refusal("serve m n", "unexpected argument 'n'");
  expect_refusal("serve m --max-len 3", "unknown flag --max-len");
  expect_refusal("serve m --port", "--port");
  expect_refusal("serve m -tp", "--tensor-parallel-size needs a value");
  expect_refusal("perplexity m", "FILE");
  expect_refusal("perplexity m text --port 1", "unknown flag --port");
  expect_refusal("perplexity m text --window 1", "--window");
}

TEST(CommandLine, HarmlessFlagsGetOneNoticeEach) {
  const Command command = parse(
      "serve --trust-remote-code m -O3 -cc \"{'level': 3}\" --cudagraph-capture-sizes 1 2 4 --swap_space=4 --port 1 "
      "-tp 1 -pp=1 --load-format auto --allowed-methods '[ \"*\" ]' --disable-log-requests");
  EXPECT_EQ(std::get<ServeOptions>(command.action).server.port, 1);
  std::vector<std::string> names;
  for (const std::string& notice : command.notices) names.emplace_back(notice, 0, notice.find(" has no effect: "));
  EXPECT_EQ(names, split_words("--compilation-config --cudagraph-capture-sizes --swap-space --trust-remote-code -O3"));
}

TEST(CommandLine, Environment) {
  EXPECT_EQ(parse("serve m", {{"VLLM_LOGGING_LEVEL", "debug"}}).log_level, log::Level::debug);
  EXPECT_TRUE(parse_serve("", {{"VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1"}}).model.allow_long_max_model_len);
  EXPECT_EQ(parse_serve("", {{"VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "60"}}).server.keep_alive_seconds, 60);
  EXPECT_EQ(parse("serve m", {{"VLLM_ROCM_USE_AITER", "1"}, {"VLLM_NEW", "1"}, {"HOME", "/"}}).notices.size(), 2);
  EXPECT_TRUE(parse("serve m", {{"VLLM_BATCH_INVARIANT", "0"}, {"VLLM_API_KEY", ""}}).notices.empty());
  EXPECT_NO_THROW(parse_perplexity("", {{"VLLM_API_KEY", "secret"}}));
  expect_refusal("serve m", "VLLM_API_KEY is not supported", {{"VLLM_API_KEY", "secret"}});
  expect_refusal("perplexity m text", "VLLM_BATCH_INVARIANT", {{"VLLM_BATCH_INVARIANT", "1"}});
  expect_refusal("serve m", "VLLM_LOGGING_LEVEL: 'LOUD'", {{"VLLM_LOGGING_LEVEL", "LOUD"}});
}

TEST(CommandLine, CompareAppendsItsFlags) {
  const PerplexityOptions options = parse_perplexity(
      "--window 2K --max-tokens 20k --dtype half --save-logits a.npy "
      "--compare \"-q fp8 --mode decode --batch_size 8 --model n --hf-overrides '{ }'\" --block-size 16",
      {{"VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1"}});
  EXPECT_TRUE(options.file == "text" && options.window == 2048 && options.max_tokens == 20000);
  const PerplexityRun& first = options.first;
  const PerplexityRun& second = options.second.value();
  EXPECT_TRUE(first.source.model == "m" && first.model.quantization.empty() && first.save_logits == "a.npy");
  EXPECT_TRUE(first.mode == ScoringMode::prefill && first.batch_size == 1);
  EXPECT_TRUE(second.source.model == "n" && second.model.quantization == "fp8" && second.save_logits.empty());
  EXPECT_TRUE(second.mode == ScoringMode::decode && second.batch_size == 8 && second.source.hf_overrides == "{ }");
  EXPECT_TRUE(second.model.dtype == DType::f16 && second.model.block_size == 16);
  EXPECT_TRUE(second.model.allow_long_max_model_len);

  EXPECT_TRUE(parse_perplexity("--compare --enforce_eager").second.value().model.enforce_eager);
  EXPECT_TRUE(parse_perplexity("--compare=--enforce-eager").second.value().model.enforce_eager);
  EXPECT_TRUE(parse_perplexity("--compare ''").second);
  EXPECT_EQ(parse_perplexity("--save-logits a --compare '--save-logits ./a'").second.value().save_logits, "");
  EXPECT_EQ(parse_perplexity("--save-logits a --compare '--save-logits b'").second.value().save_logits, "b");
  expect_refusal("perplexity m text --compare '--window 8'", "--compare: it cannot hold --window");
  expect_refusal("perplexity m text --compare '-q awq'", "--compare: --quantization: 'awq'");
  expect_refusal("perplexity m text --compare \"-q 'fp8\"", "never closed");
}

}  // namespace
}  // namespace quire
