#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/generation.h"
#include "frontend/stop_strings.h"
#include "text/detokenizer.h"

namespace quire {

// What the choices of one request share.
struct OutputRules {
  OutputRules(const Tokenizer& tokenizer, const OutputOptions& options, std::optional<OutputFormat> format = {});

  const Tokenizer& tokenizer;
  std::vector<StopString> stops;
  bool keep_stop;
  bool ignore_eos;
  bool skip_special_tokens;
  bool include_reasoning;
  std::optional<OutputFormat> format;
  std::vector<Token> markers;  // special tokens that the parser must see
  bool named_tool = false;
  int min_tokens = 0;        // a stop string that ends within so many tokens is not one
  bool prompt_only = false;  // the one token that the engine draws is dropped
  int stream_interval = 1;
};

// Turns one choice's tokens into text, cuts that at a stop string, and parses what is left. It works one token at a
// time, so their grouping into steps changes nothing.
class Output {
 public:
  // `rules` must outlive the output.
  Output(const OutputRules& rules, std::span<const Token> prompt);

  // Takes a step's events, up to the output's end or an error. A stop string may end it before the engine knows.
  void add(std::span<const TokenEvent> events);

  // What has been added since the last call.
  Delta take();

  // Whether it is time to `take`.
  bool due() const;

  bool finished() const { return finish_ != FinishReason::none; }
  int tokens() const { return tokens_; }
  int reasoning_tokens() const { return reasoning_tokens_; }

 private:
  void add_token(const TokenEvent& event);
  std::string text_of(Token token);
  void parse(std::string text);
  void add_piece(ParsedDelta piece);

  const OutputRules* rules_;
  Detokenizer detokenizer_;
  StopFilter filter_;
  std::optional<OutputParser> parser_;
  Delta delta_;
  int64_t characters_ = 0;
  int tokens_ = 0;
  int reasoning_tokens_ = 0;
  FinishReason finish_ = FinishReason::none;
};

// `logprobs` are of each token but the first. The offsets are into the prompt's text, if it has one.
std::vector<TokenScores> score_prompt(const Tokenizer& tokenizer, const PromptInfo& prompt,
                                      std::span<const Logprobs> logprobs);

}  // namespace quire
