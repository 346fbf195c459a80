#include "frontend/request_log.h"

#include "base/log.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace quire {
namespace {

std::string_view cut(std::string_view text, std::optional<int> characters) {
  if (!characters) return text;
  size_t end = 0;
  for (int i = 0; i < *characters && end < text.size(); ++i) text::read_character(text, end);
  return text.substr(0, end);
}

}  // namespace

void log_request(std::string_view id, const BuiltRequests& built, const Tokenizer& tokenizer,
                 std::optional<int> max_length) {
  const Request& request = built.choices.front();
  const SamplingParams& sampling = request.sampling;
  size_t prompt_tokens = 0;
  for (const PromptInfo& prompt : built.prompts) prompt_tokens += prompt.tokens.size();
  log::info(
      "Received request {:?}: prompts={}, prompt_tokens={}, n={}, max_tokens={}, min_tokens={}, temperature={}, "
      "top_p={}, top_k={}, min_p={}, repetition_penalty={}, frequency_penalty={}, presence_penalty={}, seed={}, "
      "priority={}, structured={}",
      id, built.prompts.size(), prompt_tokens, built.choices.size() / built.prompts.size(), request.max_tokens,
      sampling.rules.min_tokens, sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p,
      sampling.rules.repetition_penalty, sampling.rules.frequency_penalty, sampling.rules.presence_penalty,
      static_cast<int64_t>(sampling.seed), request.priority, built.grammar.has_value());
  for (const PromptInfo& prompt : built.prompts) {
    log::debug("Request {:?} has the prompt {:?}", id, cut(tokenizer.decode(prompt.tokens, false), max_length));
  }
}

void OutputLog::add(const Delta& delta) {
  std::string& text = texts_[delta.choice];
  for (const ParsedDelta& piece : delta.pieces) text += piece.text;
  if (delta.finish == FinishReason::none) return;
  log::info("Request {:?}, choice {}, generated {:?}", id_, delta.choice, cut(text, max_length_));
  texts_.erase(delta.choice);
}

}  // namespace quire
