#include "scheduler/limits.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/error.h"

namespace quire {
namespace {

template <class... Args>
[[noreturn]] void refuse(const char* param, fmt::format_string<Args...> format, Args&&... args) {
  throw RequestError(fmt::format(format, std::forward<Args>(args)...), param);
}

int64_t cache_tokens(const Capacity& capacity) {
  return static_cast<int64_t>(capacity.blocks) * capacity.groups.front().block_tokens;
}

void check_ids(std::span<const Token> tokens, int vocab_size, const char* param) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab_size) {
      refuse(param, "Token id {} in {} is out of vocabulary: ids run from 0 to {}.", token, param, vocab_size - 1);
    }
  }
}

// Each test is written so that a NaN fails it.
void check_sampling(const SamplingParams& sampling, int max_logprobs) {
  if (!(sampling.temperature >= 0 && std::isfinite(sampling.temperature))) {
    refuse("temperature", "temperature must be a finite number, at least 0, got {}.", sampling.temperature);
  }
  if (sampling.top_k < 0) refuse("top_k", "top_k must be 0 (off) or at least 1, got {}.", sampling.top_k);
  if (!(sampling.top_p > 0 && sampling.top_p <= 1)) refuse("top_p", "top_p must be in (0, 1], got {}.", sampling.top_p);
  if (!(sampling.min_p >= 0 && sampling.min_p <= 1))
    refuse("min_p", "min_p must be in [0, 1], got {}.", sampling.min_p);
  if (sampling.logprobs < -1 || sampling.logprobs > max_logprobs) {
    refuse("logprobs", "logprobs must be in [0, {}], got {}.", max_logprobs, sampling.logprobs);
  }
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
  check_sampling(request.sampling, capacity.max_logprobs);
}

int length_limit(const Request& request, const Capacity& capacity) {
  // The last token is never run, so it needs no place in the cache.
  return static_cast<int>(std::min<int64_t>(
      {std::ssize(request.prompt) + request.max_tokens, capacity.model_len, cache_tokens(capacity) + 1}));
}

}  // namespace quire
