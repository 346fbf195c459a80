#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "step/request.h"
#include "text/chat_template.h"

// What the frontend is asked for, and what it answers.
namespace quire {

struct Conversation {
  std::shared_ptr<const nlohmann::ordered_json> messages;  // also keeps alive what `options` points to
  ChatOptions options;
};

using Prompt = std::variant<std::string, std::vector<Token>, Conversation>;

// Where an output ends, and how its text is written.
struct OutputOptions {
  std::vector<std::string> stop;
  std::vector<Token> stop_token_ids;
  bool include_stop_str_in_output = false;
  bool ignore_eos = false;
  bool skip_special_tokens = true;
};

// An empty value means the model's default. The frontend checks every range.
struct GenerationRequest {
  std::vector<Prompt> prompts;
  std::optional<bool> add_special_tokens;  // by default a text gets them and a conversation does not
  int n = 1;                               // choices for each prompt
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<int> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<uint64_t> seed;
  std::optional<int> logprobs;  // how many of the likeliest tokens to report beside the chosen one
  OutputOptions output;
};

struct ScoredToken {
  Token token = 0;
  std::string_view bytes;  // the tokenizer's; may be part of a character
  float logprob = 0;       // finite
};

struct TokenScores {
  ScoredToken chosen;
  std::vector<ScoredToken> top;  // likeliest first
  int64_t text_offset = 0;       // the characters of output before this token
};

// The stop string or stop token that ended an output. The tokenizer's own end token is not named.
using StopReason = std::variant<std::monostate, Token, std::string>;

// What one step added to one choice. Joined, a choice's deltas are the same however its tokens were grouped.
struct Delta {
  int choice = 0;    // prompt * n + i
  std::string text;  // valid UTF-8; may be empty
  std::vector<Token> tokens;
  std::vector<TokenScores> scores;  // one for each of `tokens`, if asked for
  FinishReason finish = FinishReason::none;
  StopReason stop_reason;
};

// So far. A prompt counts once, however many choices it has.
struct Usage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t cached_tokens = 0;
};

struct Failure {
  enum class Kind : uint8_t { bad_request, internal, unavailable };

  Kind kind = Kind::internal;
  std::string message;
  std::string param;  // the request field at fault, or empty
};

// Called on the frontend's output thread, which all generations share: a listener must not wait.
class Listener {
 public:
  virtual ~Listener() = default;

  // The request is valid and queued.
  virtual void on_start(const std::vector<std::vector<Token>>& prompts) = 0;

  // `last` is set when every choice has finished: no call follows. What it throws comes back through `on_failure`.
  virtual void on_delta(const Delta& delta, const Usage& usage, bool last) = 0;

  // At any time, and no call follows. One choice's failure ends them all.
  virtual void on_failure(const Failure& failure) = 0;
};

}  // namespace quire
