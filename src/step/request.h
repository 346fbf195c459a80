#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

// What the engine is asked for, and what it answers: token ids only.
namespace quire {

using Token = int32_t;
using RequestId = uint64_t;

class GrammarMatcher;

struct TokenBias {
  Token token = 0;
  float bias = 0;
};

// Once `tokens` tokens have followed `start`, in the prompt or the output, and `end` has not, `end` is forced.
struct ThinkingBudget {
  int tokens = 0;
  std::vector<Token> start;
  std::vector<Token> end;
};

// What changes a request's logits before the draw, in the order that it applies.
struct LogitRules {
  std::vector<Token> allowed;   // empty allows all
  std::vector<TokenBias> bias;  // no token twice
  int min_tokens = 0;           // until the output is this long, the stop tokens are ruled out if anything else is left
  float repetition_penalty = 1;  // on tokens of the prompt or the output
  float frequency_penalty = 0;   // this and the next, on those of the output
  float presence_penalty = 0;
  std::vector<std::vector<Token>> bad_words;  // the output never completes one
  std::optional<ThinkingBudget> thinking;

  // What a row has room for on the device.
  static constexpr int kMaxAllowed = 1024;
  static constexpr int kMaxBias = 1024;
  static constexpr int kMaxStopTokens = 256;
  static constexpr int kMaxBadWords = 256;
  static constexpr int kMaxBadWordTokens = 4096;  // in all
  static constexpr int kMaxMarkerTokens = 64;     // in each of a budget's `start` and `end`
  static constexpr int kMaxLogprobTokens = 256;
};

struct SamplingParams {
  float temperature = 1;  // 0 is greedy, and turns the next three off
  int top_k = 0;          // 0 is off
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;  // a draw depends on this and on its position alone
  int logprobs = -1;  // how many of the likeliest tokens to report beside the chosen one; -1 reports nothing
  std::vector<Token> logprob_tokens;  // with `logprobs` of 0 or more: report these in place of the likeliest
  int prompt_logprobs =
      -1;  // as `logprobs`, for each prompt token but the first; such a request reads no cached prefix
  LogitRules rules;
};

// Ends an output whose tail is one pattern of `min_size` to `max_size` tokens, `count` times over.
struct RepetitionLimit {
  int min_size = 1;
  int max_size = 0;  // 0 is off
  int count = 0;
};

// Which whole rows of logits a request wants back. This is for scoring: it copies a row a token to the host.
enum class Logits : uint8_t {
  none,
  outputs,  // the row that each output token was chosen from
  all,      // the row after every prompt token too; such a request reads nothing from the prefix cache
};

struct Request {
  RequestId id = 0;
  std::vector<Token> prompt;
  SamplingParams sampling;
  int max_tokens = 1;              // at least 1; the model's length may end the output sooner
  std::vector<Token> stop_tokens;  // each ends the output, and is its last token
  std::vector<Token> forced;       // the first output tokens, taken in place of draws but still run one step at a time
  Logits logits = Logits::none;
  int priority = 0;        // under the priority policy, the lowest goes first
  std::string cache_salt;  // prefixes are shared only among requests with the same one
  RepetitionLimit repetition;
  std::shared_ptr<GrammarMatcher> grammar;  // once submitted, the engine's thread alone uses it
};

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

// By default, from the logits after a grammar's mask and before all else. A ruled-out token has minus infinity.
struct Logprobs {
  float logprob = 0;              // of the chosen token
  int rank = 0;                   // of the chosen token, from 1
  std::vector<TokenLogprob> top;  // likeliest first, or in the order of `logprob_tokens`
};

enum class FinishReason : uint8_t { none, stop, length, error, repetition };

inline constexpr Token kNoToken = -1;

// One output token of a request, or its failure. A request's events come in order, and the last has a `finish`.
struct TokenEvent {
  RequestId request = 0;
  Token token = kNoToken;  // kNoToken only with FinishReason::error
  FinishReason finish = FinishReason::none;
  int cached_tokens = 0;  // prompt tokens that the prefix cache served
  std::optional<Logprobs> logprobs;
  std::vector<float> logits;  // whole rows in order of position, each once: all those up to this token's own
  std::string error;
  // Only in a request's first event:
  std::vector<Logprobs> prompt_logprobs;            // of each prompt token but the first
  std::chrono::steady_clock::time_point scheduled;  // when it left the queue
};

}  // namespace quire
