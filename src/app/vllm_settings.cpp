#include "app/vllm_settings.h"

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace quire {
namespace {

enum Takes : uint8_t {
  toggle,  // no value: it reads as "true", and as "false" after `--no-`
  value,
  list,
  variable,
  server_variable,
};

enum Fate : uint8_t { notice, refuse };

struct Setting {
  Fate fate;
  Takes takes;
  std::string_view names;  // separated by spaces; a closing * stands for any ending
  std::string_view reason;
  std::string_view neutral = {};  // values that pass, separated by spaces and written without any
};

constexpr std::string_view kCompiler = "Quire has no compile step, and picks its own CUDA graph sizes";
constexpr std::string_view kKernels = "Quire picks its own kernels";
constexpr std::string_view kOneProcess = "Quire is one native process";
constexpr std::string_view kObsolete = "it is obsolete";
constexpr std::string_view kAuthentication = "Quire does not check API keys, so the server would be open to all";
constexpr std::string_view kCors = "Quire sends no CORS headers";
constexpr std::string_view kTools = "Quire does not parse tool calls or reasoning";
constexpr std::string_view kGrammar = "Quire has no structured outputs";
constexpr std::string_view kOneGpu = "Quire runs on one GPU";
constexpr std::string_view kLora = "Quire does not load LoRA adapters";
constexpr std::string_view kOffload = "Quire keeps its weights and cache on the device";
constexpr std::string_view kTextOnly = "Quire only generates text from text or token ids";
constexpr std::string_view kPlugIns = "Quire runs no Python plug-ins";
constexpr std::string_view kUnbuilt = "Quire does not have this feature";
constexpr std::string_view kOff = "0 false False";

constexpr Setting kSettings[] = {
    {notice, toggle, "-O0 -O1 -O2 -O3", kCompiler},
    {notice, value, "--optimization-level --compilation-config --max-cudagraph-capture-size --max-seq-len-to-capture",
     kCompiler},
    {notice, list, "--cudagraph-capture-sizes --cuda-graph-sizes", kCompiler},
    {notice, value, "--attention-backend --attention-config --moe-backend", kKernels},
    {notice, toggle, "--disable-custom-all-reduce --disable-cascade-attn", kKernels},
    {notice, value, "--guided-decoding-backend", kGrammar},
    {notice, toggle, "--trust-remote-code", "Quire never runs a checkpoint's code"},
    {notice, value, "--distributed-executor-backend --api-server-count", kOneProcess},
    {notice, value, "--swap-space --num-scheduler-steps", kObsolete},
    {notice, toggle, "--enable-reasoning --use-v2-block-manager", kObsolete},
    {notice, toggle, "--disable-log-stats", "Quire logs no periodic statistics"},

    {refuse, value, "--config", "Quire does not read flags from a file"},
    {refuse, value, "--uds --root-path", "Quire serves at the root of a TCP port"},
    {refuse, value, "--ssl-keyfile --ssl-certfile --ssl-ca-certs", "Quire serves plain HTTP only"},
    {refuse, list, "--api-key", kAuthentication},
    {refuse, value, "--allowed-origins", kCors, "[]"},
    {refuse, value, "--allowed-methods --allowed-headers", kCors, R"(["*"])"},
    {refuse, toggle, "--allow-credentials", kCors, kOff},
    {refuse, value, "--load-format", "Quire loads safetensors files", "auto safetensors"},
    {refuse, value, "--rope-scaling --rope-theta", "set it through --hf-overrides"},
    {refuse, value, "--scheduling-policy", "Quire serves requests in order of arrival", "fcfs"},
    {refuse, value, "--max-num-queued-reqs --max-num-queued-tokens", "Quire does not limit its queue"},
    {refuse, value, "--performance-mode", "set --max-num-seqs and --max-num-batched-tokens", "balanced"},
    {refuse, value, "--logprobs-mode", "Quire reports log-probabilities before any processing", "raw_logprobs"},
    {refuse, value, "--chat-template-content-format", kUnbuilt, "auto"},
    {refuse, value, "--default-chat-template-kwargs", "send chat_template_kwargs with each request", "{}"},
    {refuse, toggle, "--enable-auto-tool-choice", kTools, kOff},
    {refuse, value, "--tool-call-parser --reasoning-parser", kTools},
    {refuse, value, "--structured-outputs-config", kGrammar,
     R"({} {"backend":"auto"} {"backend":"xgrammar"} {"backend":"guidance"} {"backend":"outlines"})"},
    {refuse, toggle, "--guided-decoding-disable-any-whitespace", kGrammar, kOff},
    {refuse, toggle,
     "--trust-request-chat-template --enable-force-include-usage --return-tokens-as-token-ids "
     "--enable-server-load-tracking --enable-log-requests --enable-sleep-mode --calculate-kv-scales "
     "--disable-sliding-window --grpc",
     kUnbuilt, kOff},
    {refuse, toggle, "--disable-log-requests", kUnbuilt, "true"},
    {refuse, value, "--shutdown-timeout", "Quire does not wait for open requests when it stops", "0"},
    {refuse, value, "--tensor-parallel-size --pipeline-parallel-size --data-parallel-size", kOneGpu, "1"},
    {refuse, toggle, "--enable-expert-parallel", kOneGpu, kOff},
    {refuse, toggle, "--enable-lora", kLora, kOff},
    {refuse, list, "--lora-modules", kLora},
    {refuse, value, "--max-loras", kLora, "1"},
    {refuse, value, "--max-lora-rank", kLora, "16"},
    {refuse, value, "--speculative-config", "Quire has no speculative decoding"},
    {refuse, value, "--cpu-offload-gb --kv-offloading-size", kOffload, "0 0.0"},
    {refuse, value, "--kv-transfer-config --kv-events-config --quantization-config --otlp-traces-endpoint", kUnbuilt},
    {refuse, list, "--kv-cache-dtype-skip-layers", "all layers share one cache type"},
    {refuse, value, "--runner --task", kTextOnly, "auto generate"},
    {refuse, value, "--convert", kTextOnly, "auto none"},
    {refuse, value, "--pooler-config --limit-mm-per-prompt", kTextOnly, "{}"},
    {refuse, toggle, "--enable-prompt-embeds --skip-tokenizer-init", kTextOnly, kOff},
    {refuse, value, "--tokenizer-mode", "Quire reads tokenizer.json", "auto hf"},
    {refuse, list, "--logits-processors", kPlugIns},
    {refuse, value, "--middleware --tool-parser-plugin", kPlugIns},
    {refuse, value, "--model-impl", "Quire runs its own model code", "auto vllm"},

    {notice, variable, "VLLM_ATTENTION_BACKEND VLLM_USE_DEEP_GEMM VLLM_ROCM_*", kKernels},
    {notice, variable, "VLLM_WORKER_MULTIPROC_METHOD VLLM_TRACE_FUNCTION", kOneProcess},
    {notice, variable, "VLLM_CACHE_ROOT", kCompiler},
    {notice, variable, "VLLM_USE_V1", kObsolete},
    {notice, variable, "VLLM_NO_USAGE_STATS", "Quire sends no usage statistics"},
    {notice, server_variable, "VLLM_PORT VLLM_HOST_IP", "--host and --port set the address"},
    {refuse, variable, "VLLM_BATCH_INVARIANT", "results can differ in rounding from batch to batch", kOff},
    {refuse, variable, "VLLM_USE_MODELSCOPE", "Quire downloads from the Hugging Face Hub", kOff},
    {refuse, server_variable, "VLLM_API_KEY", kAuthentication},
    {refuse, server_variable, "VLLM_MAX_STOP_STRINGS", kUnbuilt},
    {refuse, server_variable, "VLLM_SERVER_DEV_MODE VLLM_ENABLE_RESPONSES_API_STORE", kUnbuilt, kOff},
    {refuse, server_variable, "VLLM_ALLOW_RUNTIME_LORA_UPDATING", kLora, kOff},
};

constexpr std::pair<std::string_view, std::string_view> kShortNames[] = {
    {"-O", "--optimization-level"},  {"-ac", "--attention-config"},       {"-cc", "--compilation-config"},
    {"-dp", "--data-parallel-size"}, {"-pp", "--pipeline-parallel-size"}, {"-tp", "--tensor-parallel-size"},
    {"-q", "--quantization"},
};

bool lists(std::string_view words, std::string_view wanted) {
  while (!words.empty()) {
    const std::string_view word = words.substr(0, words.find(' '));
    if (word.ends_with('*') ? wanted.starts_with(word.substr(0, word.size() - 1)) : word == wanted) return true;
    words.remove_prefix(std::min(word.size() + 1, words.size()));
  }
  return false;
}

const Setting* find_setting(std::string_view name) {
  const auto* found = std::ranges::find_if(kSettings, [&](const Setting& row) { return lists(row.names, name); });
  return found == std::end(kSettings) ? nullptr : found;
}

void judge(const Setting& setting, const std::string& name, std::string given, std::vector<std::string>& notices) {
  if (setting.fate == notice) {
    notices.push_back(fmt::format("{} has no effect: {}", name, setting.reason));
    return;
  }
  std::erase_if(given, [](unsigned char c) { return std::isspace(c); });
  if (lists(setting.neutral, given)) return;
  // A value is quoted only where another would pass, which keeps keys out of the log.
  const bool quote = setting.takes == value && !setting.neutral.empty();
  fail("{}{} is not supported: {}", name, quote ? " " + given : "", setting.reason);
}

// Neither a negative number nor a text that happens to start with a dash.
bool is_flag(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  return name.size() > 1 && name[0] == '-' && !std::isdigit(static_cast<unsigned char>(name[1])) &&
         name.find_first_of(" \n") == name.npos;
}

// The long name, and what follows an equals sign.
std::pair<std::string, std::optional<std::string>> read_flag(const std::string& word) {
  const size_t equals = word.find('=');
  std::string name = word.substr(0, equals);
  if (const size_t dot = name.find('.'); dot != name.npos) {
    fail("{} is not supported: give {} one whole JSON value", name, name.substr(0, dot));
  }
  std::ranges::replace(name, '_', '-');
  for (const auto& [short_name, long_name] : kShortNames) {
    if (name == short_name) name = long_name;
  }
  return {name, equals == word.npos ? std::nullopt : std::optional(word.substr(equals + 1))};
}

}  // namespace

std::vector<std::string> sift_flags(std::span<const std::string> words, std::vector<std::string>& notices) {
  std::vector<std::string> rest;
  std::map<std::string, std::pair<const Setting*, std::string>> found;  // by name: the last repeat wins
  for (size_t at = 0; at < words.size();) {
    const std::string& word = words[at++];
    if (word == "--") {
      rest.insert(rest.end(), words.begin() + at - 1, words.end());
      break;
    }
    // The value of --compare is made of flags, and is sifted when its turn comes.
    if (!is_flag(word) || (!rest.empty() && rest.back() == "--compare")) {
      rest.push_back(word);
      continue;
    }

    auto [name, given] = read_flag(word);
    const Setting* setting = find_setting(name);
    if (const Setting* negated = name.starts_with("--no-") ? find_setting("--" + name.substr(5)) : nullptr;
        negated && negated->takes == toggle && !given) {
      setting = negated;
      name.erase(2, 3);
      given = "false";
    }
    if (!setting) {
      // CLI11 would give `--x=` the next word as its value.
      const bool joined = given && !given->empty();
      rest.push_back(joined ? name + "=" + *given : name);
      if (given && !joined) rest.emplace_back();
      continue;
    }

    const auto value_follows = [&] { return at < words.size() && !is_flag(words[at]); };
    if (!given && setting->takes != toggle) {
      if (!value_follows()) fail("{} needs a value", name);
      given = words[at++];
      while (setting->takes == list && value_follows()) ++at;
    }
    found[name] = {setting, given.value_or("true")};
  }
  for (const auto& [name, use] : found) judge(*use.first, name, use.second, notices);
  return rest;
}

void sift_environment(const Environment& environment, bool serving, std::vector<std::string>& notices) {
  for (const auto& [name, given] : environment) {
    if (!name.starts_with("VLLM_") || given.empty()) continue;
    const Setting* setting = find_setting(name);
    if (!setting) {
      notices.push_back(fmt::format("{} has no effect: Quire does not know this variable", name));
    } else if (serving || setting->takes != server_variable) {
      judge(*setting, name, given, notices);
    }
  }
}

}  // namespace quire
