#include "scheduler/limits.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "base/error.h"

namespace quire {
namespace {

template <class... Args>
[[noreturn]] void refuse(const char* param, fmt::format_string<Args...> format, Args&&... args) {
  throw RequestError(fmt::format(format, std::forward<Args>(args)...), param);
}

int64_t cache_tokens(const Capacity& capacity) {
  return context_tokens(capacity.groups, capacity.blocks, capacity.step_tokens);
}

void check_ids(std::span<const Token> tokens, int vocab_size, const char* param) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab_size) {
      refuse(param, "Token id {} in {} is out of vocabulary: ids run from 0 to {}.", token, param, vocab_size - 1);
    }
  }
}

void check_count(size_t count, int most, const char* param, const char* unit) {
  if (count > static_cast<size_t>(most)) refuse(param, "{} may hold at most {} {}, got {}.", param, most, unit, count);
}

// This and the later tests of floats are written so that a NaN fails them.
void check_penalty(float penalty, const char* param) {
  if (!(penalty >= -2 && penalty <= 2)) refuse(param, "{} must be in [-2, 2], got {}.", param, penalty);
}

void check_bias(std::span<const TokenBias> bias, int vocab_size) {
  check_count(bias.size(), LogitRules::kMaxBias, "logit_bias", "tokens");
  std::vector<Token> tokens;
  tokens.reserve(bias.size());
  for (const TokenBias& entry : bias) {
    if (!std::isfinite(entry.bias)) {
      refuse("logit_bias", "logit_bias must hold finite numbers, got {} for token {}.", entry.bias, entry.token);
    }
    tokens.push_back(entry.token);
  }
  check_ids(tokens, vocab_size, "logit_bias");
  std::ranges::sort(tokens);
  if (const auto twice = std::ranges::adjacent_find(tokens); twice != tokens.end()) {
    refuse("logit_bias", "logit_bias names token {} twice.", *twice);
  }
}

void check_bad_words(std::span<const std::vector<Token>> words, int vocab_size) {
  check_count(words.size(), LogitRules::kMaxBadWords, "bad_words", "token sequences");
  size_t tokens = 0;
  for (const std::vector<Token>& word : words) {
    if (word.empty()) refuse("bad_words", "bad_words cannot hold a word of no tokens.");
    check_ids(word, vocab_size, "bad_words");
    tokens += word.size();
  }
  check_count(tokens, LogitRules::kMaxBadWordTokens, "bad_words", "tokens in all");
}

void check_thinking(const ThinkingBudget& budget, int vocab_size) {
  constexpr const char* kParam = "thinking_token_budget";
  if (budget.tokens < 0) refuse(kParam, "{} must be at least 0, got {}.", kParam, budget.tokens);
  for (const std::vector<Token>* marker : {&budget.start, &budget.end}) {
    if (marker->empty() || marker->size() > LogitRules::kMaxMarkerTokens) {
      refuse(kParam, "{} needs reasoning markers of 1 to {} tokens, but one has {}.", kParam,
             LogitRules::kMaxMarkerTokens, marker->size());
    }
    check_ids(*marker, vocab_size, kParam);
  }
}

void check_rules(const Request& request, int vocab_size) {
  const LogitRules& rules = request.sampling.rules;
  check_count(rules.allowed.size(), LogitRules::kMaxAllowed, "allowed_token_ids", "tokens");
  check_ids(rules.allowed, vocab_size, "allowed_token_ids");
  check_bias(rules.bias, vocab_size);
  if (rules.min_tokens < 0 || rules.min_tokens > request.max_tokens) {
    refuse("min_tokens", "min_tokens must be from 0 to max_tokens, which is {}, got {}.", request.max_tokens,
           rules.min_tokens);
  }
  if (rules.min_tokens > 0) {
    check_count(request.stop_tokens.size(), LogitRules::kMaxStopTokens, "stop_token_ids", "tokens with min_tokens");
  }
  if (!(rules.repetition_penalty > 0 && std::isfinite(rules.repetition_penalty))) {
    refuse("repetition_penalty", "repetition_penalty must be a finite number above 0, got {}.",
           rules.repetition_penalty);
  }
  check_penalty(rules.frequency_penalty, "frequency_penalty");
  check_penalty(rules.presence_penalty, "presence_penalty");
  check_bad_words(rules.bad_words, vocab_size);
  if (rules.thinking) check_thinking(*rules.thinking, vocab_size);
}

void check_repetition(const RepetitionLimit& limit) {
  constexpr const char* kParam = "repetition_detection";
  if (limit.max_size < 0 || limit.min_size < 0 || (limit.max_size > 0 && limit.min_size > limit.max_size)) {
    refuse(kParam, "{} needs 0 <= min_pattern_size <= max_pattern_size, got {} and {}.", kParam, limit.min_size,
           limit.max_size);
  }
  if (limit.max_size > 0 && limit.count < 2) {
    refuse(kParam, "{} needs a min_count of at least 2, got {}.", kParam, limit.count);
  }
}

void check_logprobs(const SamplingParams& sampling, const Capacity& capacity) {
  for (const auto& [count, param] :
       {std::pair{sampling.logprobs, "logprobs"}, {sampling.prompt_logprobs, "prompt_logprobs"}}) {
    if (count < -1 || count > capacity.max_logprobs) {
      refuse(param, "{} must be in [0, {}], got {}. --max-logprobs sets the limit.", param, capacity.max_logprobs,
             count);
    }
  }
  check_count(sampling.logprob_tokens.size(), LogitRules::kMaxLogprobTokens, "logprob_token_ids", "tokens");
  check_ids(sampling.logprob_tokens, capacity.vocab_size, "logprob_token_ids");
  if (!sampling.logprob_tokens.empty() && sampling.logprobs < 0) {
    refuse("logprob_token_ids", "logprob_token_ids needs logprobs to be set.");
  }
}

void check_draw(const SamplingParams& sampling) {
  if (!(sampling.temperature >= 0 && std::isfinite(sampling.temperature))) {
    refuse("temperature", "temperature must be a finite number, at least 0, got {}.", sampling.temperature);
  }
  if (sampling.top_k < 0) refuse("top_k", "top_k must be 0 (off) or at least 1, got {}.", sampling.top_k);
  if (!(sampling.top_p > 0 && sampling.top_p <= 1)) refuse("top_p", "top_p must be in (0, 1], got {}.", sampling.top_p);
  if (!(sampling.min_p >= 0 && sampling.min_p <= 1))
    refuse("min_p", "min_p must be in [0, 1], got {}.", sampling.min_p);
}

}  // namespace

void check_request(const Request& request, const Capacity& capacity, bool chunked_prefill) {
  const int64_t prompt = std::ssize(request.prompt);
  if (prompt == 0) refuse("prompt", "The prompt cannot be empty.");
  if (prompt >= capacity.model_len) {
    refuse("input_tokens",
           "This model's maximum context length is {} tokens. The prompt has {} input tokens, which leaves no room "
           "for output. Shorten the prompt.",
           capacity.model_len, prompt);
  }
  if (prompt > cache_tokens(capacity)) {
    refuse("input_tokens",
           "The prompt has {} input tokens, but the KV cache holds {}, which bounds the maximum context length. "
           "Shorten the prompt, or give the cache more memory.",
           prompt, cache_tokens(capacity));
  }
  if (!chunked_prefill && prompt > capacity.step_tokens) {
    refuse("input_tokens",
           "The prompt has {} input tokens, but a step runs at most {} and chunked prefill is off. Shorten the prompt, "
           "or raise --max-num-batched-tokens.",
           prompt, capacity.step_tokens);
  }
  if (request.max_tokens < 1) refuse("max_tokens", "max_tokens must be at least 1, got {}.", request.max_tokens);
  check_ids(request.prompt, capacity.vocab_size, "prompt");
  check_ids(request.stop_tokens, capacity.vocab_size, "stop_token_ids");
  check_ids(request.forced, capacity.vocab_size, "forced");
  check_draw(request.sampling);
  check_logprobs(request.sampling, capacity);
  check_rules(request, capacity.vocab_size);
  check_repetition(request.repetition);
}

int length_limit(const Request& request, const Capacity& capacity) {
  // The last token is never run, so it needs no place in the cache.
  return static_cast<int>(std::min<int64_t>(
      {std::ssize(request.prompt) + request.max_tokens, capacity.model_len, cache_tokens(capacity) + 1}));
}

}  // namespace quire
