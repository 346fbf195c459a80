#include "frontend/output.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace quire {
namespace {

constexpr float kLeastLogprob = -9999;  // JSON has no infinity
constexpr float kMostLogprob = 3e38F;   // --logprobs-mode can make them logits

TokenScores score(const Tokenizer& tokenizer, Token token, const Logprobs& logprobs, int64_t offset) {
  const auto scored = [&](Token id, float logprob, int rank) {
    return ScoredToken{id, tokenizer.bytes(id), std::fmin(std::fmax(logprob, kLeastLogprob), kMostLogprob), rank};
  };
  TokenScores scores{.chosen = scored(token, logprobs.logprob, logprobs.rank), .text_offset = offset};
  scores.top.reserve(logprobs.top.size());
  int rank = 0;
  for (const TokenLogprob& each : logprobs.top) scores.top.push_back(scored(each.token, each.logprob, ++rank));
  return scores;
}

}  // namespace

OutputRules::OutputRules(const Tokenizer& tokenizer, const OutputOptions& options, std::optional<OutputFormat> format)
    : tokenizer(tokenizer),
      stops(options.stop.begin(), options.stop.end()),
      keep_stop(options.include_stop_str_in_output),
      ignore_eos(options.ignore_eos),
      skip_special_tokens(options.skip_special_tokens.value_or(true)),
      include_reasoning(options.include_reasoning),
      format(std::move(format)) {
  if (!this->format) return;
  for (const std::string_view marker : this->format->visible_tokens()) {
    if (const auto id = tokenizer.find(marker); id && tokenizer.is_special(*id)) markers.push_back(*id);
  }
}

Output::Output(const OutputRules& rules, std::span<const Token> prompt)
    : rules_(&rules),
      detokenizer_(rules.tokenizer, prompt, rules.skip_special_tokens),
      filter_(rules.stops, rules.keep_stop) {
  if (rules.format) parser_.emplace(*rules.format);
}

void Output::add(std::span<const TokenEvent> events) {
  for (const TokenEvent& event : events) {
    if (finished() || event.finish == FinishReason::error) break;
    if (rules_->prompt_only) {
      finish_ = FinishReason::length;
    } else {
      add_token(event);
    }
  }
}

Delta Output::take() {
  delta_.finish = finish_;
  delta_.calls = parser_ ? parser_->calls() : 0;
  delta_.finish_is_tool_calls = finish_ == FinishReason::stop && delta_.calls > 0 && !rules_->named_tool;
  return std::exchange(delta_, {});
}

bool Output::due() const {
  const auto held = std::ssize(delta_.tokens);
  return finished() || held >= rules_->stream_interval || (held > 0 && held == tokens_);
}

void Output::add_token(const TokenEvent& event) {
  ++tokens_;
  delta_.tokens.push_back(event.token);
  if (event.logprobs) delta_.scores.push_back(score(rules_->tokenizer, event.token, *event.logprobs, characters_));

  const bool stop_token = event.finish == FinishReason::stop;
  std::string text = !stop_token || rules_->keep_stop ? text_of(event.token) : std::string();
  if (event.finish != FinishReason::none) text += detokenizer_.flush();
  characters_ += static_cast<int64_t>(text::count_characters(text));

  std::string passed;
  if (const StopString* match = filter_.add(text, passed, tokens_ > rules_->min_tokens)) {
    finish_ = FinishReason::stop;
    delta_.stop_reason = match->text();
  } else if (event.finish != FinishReason::none) {
    filter_.flush(passed);
    finish_ = event.finish;
    const bool end_of_text = !rules_->ignore_eos && event.token == rules_->tokenizer.eos_id();
    if (stop_token && !end_of_text) delta_.stop_reason = event.token;
  }
  parse(std::move(passed));
}

std::string Output::text_of(Token token) {
  if (rules_->skip_special_tokens && std::ranges::count(rules_->markers, token) > 0) {
    return detokenizer_.flush().append(rules_->tokenizer.bytes(token));
  }
  return detokenizer_.add(token);
}

// `text` is what one token let through.
void Output::parse(std::string text) {
  if (!parser_) {
    if (!text.empty()) add_piece({.text = std::move(text)});
    return;
  }
  const bool was_reasoning = parser_->in_reasoning();
  for (ParsedDelta& piece : parser_->feed(text)) add_piece(std::move(piece));
  if (was_reasoning && parser_->in_reasoning()) ++reasoning_tokens_;
  if (!finished()) return;
  for (ParsedDelta& piece : parser_->finish()) add_piece(std::move(piece));
}

void Output::add_piece(ParsedDelta piece) {
  if (piece.kind == ParsedDelta::Kind::reasoning && !rules_->include_reasoning) return;
  std::vector<ParsedDelta>& pieces = delta_.pieces;
  if (!pieces.empty() && pieces.back().kind == piece.kind && piece.kind != ParsedDelta::Kind::call) {
    pieces.back().text += piece.text;
  } else {
    pieces.push_back(std::move(piece));
  }
}

std::vector<TokenScores> score_prompt(const Tokenizer& tokenizer, const PromptInfo& prompt,
                                      std::span<const Logprobs> logprobs) {
  QUIRE_CHECK(logprobs.size() + 1 == prompt.tokens.size());
  std::vector<TokenScores> scores;
  scores.reserve(prompt.tokens.size());
  Detokenizer detokenizer(tokenizer, {}, false);
  int64_t characters = 0;
  const Logprobs none;
  for (size_t i = 0; i < prompt.tokens.size(); ++i) {
    scores.push_back(score(tokenizer, prompt.tokens[i], i == 0 ? none : logprobs[i - 1], characters));
    characters += static_cast<int64_t>(text::count_characters(detokenizer.add(prompt.tokens[i])));
  }
  // What the tokenizer put before the text, such as BOS, takes no room in it.
  const int64_t added = characters - static_cast<int64_t>(text::count_characters(prompt.text));
  if (added > 0 && !prompt.text.empty()) {
    for (TokenScores& each : scores) each.text_offset = std::max<int64_t>(each.text_offset - added, 0);
  }
  return scores;
}

}  // namespace quire
