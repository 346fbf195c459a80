#include "frontend/request_builder.h"

#include <algorithm>
#include <limits>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "text/tokenizer.h"

namespace quire {
namespace {

constexpr size_t kMaxStopStrings = 4;
constexpr size_t kMaxStopTokens = 128;
constexpr size_t kMaxPromptTokens = size_t{64} << 20;  // over all of a request's choices, since each holds a copy
constexpr double kLeastTemperature = 0.01;             // below it, dividing the logits can overflow

template <class T>
void require(bool valid, std::string_view name, std::string_view range, T value) {
  if (!valid) throw RequestError(fmt::format("{} must be {}, got {}.", name, range, value), std::string(name));
}

template <class T>
void require_between(std::string_view name, T value, T least, T most) {
  require(value >= least && value <= most, name, fmt::format("in [{}, {}]", least, most), value);
}

void warn_unless_neutral(std::string_view name, float value, float neutral) {
  if (value != neutral) {
    log::warning("The model's generation config sets {} to {}, which is not supported and not applied", name, value);
  }
}

}  // namespace

RequestBuilder::RequestBuilder(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const Capacity& capacity,
                               const FrontendConfig& config)
    : tokenizer_(tokenizer),
      chat_template_(chat_template),
      capacity_(capacity),
      defaults_(config.sampling),
      eos_tokens_(config.eos_tokens) {
  if (const auto eos = tokenizer.eos_id()) eos_tokens_.push_back(*eos);
  // The model cannot write such an id, and the engine would refuse every request that named it.
  std::erase_if(eos_tokens_, [&](Token id) { return id < 0 || id >= capacity.vocab_size; });

  warn_unless_neutral("repetition_penalty", defaults_.repetition_penalty, 1);
  warn_unless_neutral("presence_penalty", defaults_.presence_penalty, 0);
  warn_unless_neutral("frequency_penalty", defaults_.frequency_penalty, 0);
  try {
    sampling({});
  } catch (const RequestError& error) {
    fail("The model's generation config is not usable: {} Correct it with --override-generation-config", error.what());
  }
}

BuiltRequests RequestBuilder::build(const GenerationRequest& request, uint64_t drawn_seed) const {
  const size_t prompts = request.prompts.size();
  require(prompts >= 1 && prompts <= kMaxPrompts, "prompt", fmt::format("1 to {} prompts", kMaxPrompts), prompts);
  require_between("n", request.n, 1, kMaxChoices / static_cast<int>(prompts));
  if (request.max_tokens) require_between("max_tokens", *request.max_tokens, 1, capacity_.model_len);

  Request choice{.sampling = sampling(request), .stop_tokens = stop_tokens(request.output)};
  require(request.n == 1 || choice.sampling.temperature > 0, "n", "1 when using greedy sampling", request.n);
  // If the prompt leaves less room than this, the engine ends the output sooner.
  choice.max_tokens = std::min(request.max_tokens.value_or(defaults_.max_tokens.value_or(capacity_.model_len)),
                               defaults_.max_tokens_cap.value_or(capacity_.model_len));

  BuiltRequests built;
  size_t copied = 0;
  for (const Prompt& prompt : request.prompts) {
    choice.prompt = encode(prompt, request.add_special_tokens);
    copied += choice.prompt.size() * request.n;
    if (copied > kMaxPromptTokens) {
      throw RequestError(fmt::format("The prompts times n are more than {} tokens.", kMaxPromptTokens), "n");
    }
    for (int i = 0; i < request.n; ++i) {
      // Without a seed, copies of one prompt must differ too.
      choice.sampling.seed = request.seed ? *request.seed + i : drawn_seed + built.choices.size();
      built.choices.push_back(choice);
    }
    built.prompts.push_back(choice.prompt);
  }
  return built;
}

std::vector<Token> RequestBuilder::encode(const Prompt& prompt, std::optional<bool> add_special_tokens) const {
  if (const auto* text = std::get_if<std::string>(&prompt)) {
    return tokenizer_.encode(*text, add_special_tokens.value_or(true));
  }
  if (const auto* chat = std::get_if<Conversation>(&prompt)) {
    // A template writes the special tokens that it wants: adding the tokenizer's would double BOS.
    return tokenizer_.encode(chat_template_.render(*chat->messages, chat->options), add_special_tokens.value_or(false));
  }
  return std::get<std::vector<Token>>(prompt);
}

SamplingParams RequestBuilder::sampling(const GenerationRequest& request) const {
  const double temperature = request.temperature.value_or(defaults_.temperature);
  const double top_p = request.top_p.value_or(defaults_.top_p);
  const double min_p = request.min_p.value_or(defaults_.min_p);
  const int top_k = request.top_k.value_or(defaults_.top_k);
  require_between("temperature", temperature, 0.0, 2.0);
  require(top_p > 0 && top_p <= 1, "top_p", "in (0, 1]", top_p);
  require_between("min_p", min_p, 0.0, 1.0);
  require(top_k >= -1, "top_k", "0 or -1 (off), or at least 1", top_k);
  if (request.logprobs) require_between("logprobs", *request.logprobs, 0, capacity_.max_logprobs);

  const int logprobs = request.logprobs.value_or(-1);
  if (temperature == 0) return {.temperature = 0, .logprobs = logprobs};
  return {.temperature = static_cast<float>(std::max(temperature, kLeastTemperature)),
          .top_k = top_k < capacity_.vocab_size ? std::max(top_k, 0) : 0,
          .top_p = std::max(static_cast<float>(top_p), std::numeric_limits<float>::min()),
          .min_p = static_cast<float>(min_p),
          .logprobs = logprobs};
}

std::vector<Token> RequestBuilder::stop_tokens(const OutputOptions& options) const {
  require(options.stop.size() <= kMaxStopStrings, "stop", fmt::format("at most {} strings", kMaxStopStrings),
          options.stop.size());
  if (std::ranges::count(options.stop, "") > 0) throw RequestError("stop cannot contain an empty string.", "stop");

  std::vector<Token> tokens = options.stop_token_ids;
  require(tokens.size() <= kMaxStopTokens, "stop_token_ids", fmt::format("at most {} ids", kMaxStopTokens),
          tokens.size());
  for (const Token id : tokens) require_between("stop_token_ids", id, 0, capacity_.vocab_size - 1);
  if (!options.ignore_eos) tokens.insert(tokens.end(), eos_tokens_.begin(), eos_tokens_.end());
  return tokens;
}

}  // namespace quire
