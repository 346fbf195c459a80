#include "frontend/choices.h"

#include <algorithm>
#include <utility>

namespace quire {

Choices::Choices(BuiltRequests& built, ChoiceRecord::Time arrival)
    : rules_(std::move(built.rules)),
      prompts_(std::move(built.prompts)),
      n_(static_cast<int>(built.choices.size() / prompts_.size())),
      scores_prompt_(built.choices.front().sampling.prompt_logprobs >= 0),
      groups_(prompts_.size(), {.open = n_}),
      open_(static_cast<int>(built.choices.size())) {
  const auto now = std::chrono::steady_clock::now();
  choices_.reserve(built.choices.size());
  for (const Request& request : built.choices) {
    choices_.push_back({.output = Output(*rules_, request.prompt),
                        .record = {.arrival = arrival,
                                   .queued = now,
                                   .prompt_tokens = static_cast<int>(request.prompt.size()),
                                   .max_tokens = request.max_tokens}});
  }
  for (const PromptInfo& prompt : prompts_) usage_.prompt_tokens += std::ssize(prompt.tokens);
  if (rules_->format && !rules_->format->reasoning_end().empty()) usage_.reasoning_tokens = 0;
}

std::optional<Delta> Choices::add(int index, std::span<const TokenEvent> events, ChoiceRecord::Time now,
                                  Observer* observer) {
  const TokenEvent& event = events.front();
  if (event.finish == FinishReason::error) return std::nullopt;
  Choice& choice = choices_[index];
  ChoiceRecord& record = choice.record;
  const bool first = record.output_tokens == 0;
  if (first) {
    record.scheduled = std::max(event.scheduled, record.queued);
    record.first_token = now;
    record.cached_tokens = event.cached_tokens;
    if (index % n_ == 0) usage_.cached_tokens += event.cached_tokens;
  }

  choice.output.add(events);
  const int drawn = std::max(choice.output.tokens(), 1);  // even where only the prompt was wanted
  const int added = drawn - std::exchange(record.output_tokens, drawn);
  const auto gap = now - std::exchange(record.last_token, now);
  if (observer) observer->on_tokens(record, added, first ? std::nullopt : std::optional(gap));
  if (!choice.output.due()) return std::nullopt;

  Delta delta = choice.output.take();
  delta.choice = index;
  if (first && scores_prompt_) {
    delta.prompt_scores = std::make_shared<std::vector<TokenScores>>(
        score_prompt(rules_->tokenizer, prompts_[index / n_], event.prompt_logprobs));
  }
  usage_.completion_tokens += std::ssize(delta.tokens);
  if (const int reasoning = choice.output.reasoning_tokens(); usage_.reasoning_tokens) {
    *usage_.reasoning_tokens += reasoning - std::exchange(choice.reported_reasoning, reasoning);
  }
  if (delta.finish != FinishReason::none) {
    using End = ChoiceRecord::End;
    end(index,
        delta.finish == FinishReason::stop     ? End::stop
        : delta.finish == FinishReason::length ? End::length
                                               : End::repetition,
        observer);
  }
  return delta;
}

void Choices::end(int index, ChoiceRecord::End how, Observer* observer) {
  Choice& choice = choices_[index];
  Group& group = groups_[index / n_];
  choice.open = false;
  --open_;
  --group.open;
  group.longest = std::max(group.longest, choice.record.output_tokens);
  if (!observer) return;
  observer->on_choice_end(choice.record, how);
  if (group.open == 0) observer->on_prompt_end(n_, group.longest);
}

}  // namespace quire
