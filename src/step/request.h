#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What the engine is asked for, and what it answers: token ids only.
namespace quire {

using Token = int32_t;
using RequestId = uint64_t;

struct SamplingParams {
  float temperature = 1;  // 0 is greedy, and turns the next three off
  int top_k = 0;          // 0 is off
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;  // a draw depends on this and on its position alone
  int logprobs = -1;  // how many of the likeliest tokens to report beside the chosen one; -1 reports nothing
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
};

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

// From the logits as the model gave them, before temperature and filters.
struct Logprobs {
  float logprob = 0;              // of the chosen token
  int rank = 0;                   // of the chosen token, from 1
  std::vector<TokenLogprob> top;  // likeliest first
};

enum class FinishReason : uint8_t { none, stop, length, error };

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
};

}  // namespace quire
