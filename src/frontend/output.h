#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "frontend/generation.h"
#include "frontend/stop_strings.h"
#include "text/detokenizer.h"

namespace quire {

// What the choices of one request share.
struct OutputRules {
  OutputRules(const Tokenizer& tokenizer, const OutputOptions& options);

  const Tokenizer& tokenizer;
  std::vector<StopString> stops;
  bool keep_stop;
  bool ignore_eos;
  bool skip_special_tokens;
};

// Turns one choice's tokens into text. It works one token at a time, so their grouping into steps changes nothing.
class Output {
 public:
  // `rules` must outlive the output.
  Output(const OutputRules& rules, std::span<const Token> prompt);

  // What a step's events add, up to the output's end or an error. A stop string may end it before the engine knows.
  Delta add(std::span<const TokenEvent> events);

  bool finished() const { return finished_; }

 private:
  void add_token(const TokenEvent& event, Delta& delta);
  TokenScores score(Token token, const Logprobs& logprobs) const;

  const OutputRules* rules_;
  Detokenizer detokenizer_;
  StopFilter filter_;
  int64_t characters_ = 0;
  bool finished_ = false;
};

}  // namespace quire
