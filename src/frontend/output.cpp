#include "frontend/output.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "text/utf8.h"

namespace quire {
namespace {

constexpr float kLeastLogprob = -9999;  // JSON has no infinity

}  // namespace

OutputRules::OutputRules(const Tokenizer& tokenizer, const OutputOptions& options)
    : tokenizer(tokenizer),
      stops(options.stop.begin(), options.stop.end()),
      keep_stop(options.include_stop_str_in_output),
      ignore_eos(options.ignore_eos),
      skip_special_tokens(options.skip_special_tokens.value_or(true)) {}

Output::Output(const OutputRules& rules, std::span<const Token> prompt)
    : rules_(&rules),
      detokenizer_(rules.tokenizer, prompt, rules.skip_special_tokens),
      filter_(rules.stops, rules.keep_stop) {}

Delta Output::add(std::span<const TokenEvent> events) {
  Delta delta;
  for (const TokenEvent& event : events) {
    if (finished_ || event.finish == FinishReason::error) break;
    add_token(event, delta);
    finished_ = delta.finish != FinishReason::none;
  }
  return delta;
}

void Output::add_token(const TokenEvent& event, Delta& delta) {
  delta.tokens.push_back(event.token);
  if (event.logprobs) delta.scores.push_back(score(event.token, *event.logprobs));

  const bool stop_token = event.finish == FinishReason::stop;
  std::string text = !stop_token || rules_->keep_stop ? detokenizer_.add(event.token) : std::string();
  if (event.finish != FinishReason::none) text += detokenizer_.flush();
  characters_ += std::ranges::count_if(text, [](char byte) { return !text::is_continuation(byte); });

  if (const StopString* match = filter_.add(text, delta.text)) {
    delta.finish = FinishReason::stop;
    delta.stop_reason = match->text();
  } else if (event.finish != FinishReason::none) {
    filter_.flush(delta.text);
    delta.finish = event.finish;
    const bool end_of_text = !rules_->ignore_eos && event.token == rules_->tokenizer.eos_id();
    if (stop_token && !end_of_text) delta.stop_reason = event.token;
  }
}

TokenScores Output::score(Token token, const Logprobs& logprobs) const {
  const auto scored = [this](Token id, float logprob) {
    return ScoredToken{id, rules_->tokenizer.bytes(id), std::fmax(logprob, kLeastLogprob)};
  };
  TokenScores scores{.chosen = scored(token, logprobs.logprob), .text_offset = characters_};
  scores.top.reserve(logprobs.top.size());
  for (const TokenLogprob& each : logprobs.top) scores.top.push_back(scored(each.token, each.logprob));
  return scores;
}

}  // namespace quire
