#include "engine/grammars.h"

#include <algorithm>

#include "base/error.h"

namespace quire {
namespace {

std::string failure_text(std::string_view cause) { return fmt::format("Structured output failed: {}", cause); }

void follow(GrammarMatcher& matcher, TokenEvent& event) {
  try {
    if (!matcher.accept(event.token)) fail("the grammar does not allow token {} here.", event.token);
    if (matcher.finished()) event.finish = FinishReason::stop;
  } catch (const std::exception& error) {
    event = {.request = event.request,
             .finish = FinishReason::error,
             .cached_tokens = event.cached_tokens,
             .error = failure_text(error.what()),
             .scheduled = event.scheduled};
  }
}

}  // namespace

Grammars::Grammars(Scheduler& scheduler, int vocab_size, int threads)
    : scheduler_(scheduler), words_(mask_words(vocab_size)), filler_(threads) {}

void Grammars::add(const Request& request) {
  if (request.grammar) matchers_[request.id] = request.grammar;
}

// A step gives a request one token at most, so no event follows one that is made the last here.
void Grammars::accept(std::vector<TokenEvent>& events) {
  if (matchers_.empty()) return;
  for (TokenEvent& event : events) {
    const auto found = matchers_.find(event.request);
    if (found == matchers_.end()) continue;
    if (event.token != kNoToken) follow(*found->second, event);
    if (event.finish == FinishReason::none) continue;
    scheduler_.cancel(event.request);
    matchers_.erase(found);
  }
}

const TokenMasks& Grammars::masks(std::vector<TokenEvent>& failures) {
  const std::vector<ConstrainedRow> rows = scheduler_.constrained_rows();
  masks_.rows.clear();
  masks_.bits.resize(rows.size() * words_);
  const auto place = [&](size_t index) { return std::span(masks_.bits).subspan(index * words_, words_); };
  std::vector<MaskJob> jobs(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) jobs[i] = {.matcher = matchers_.at(rows[i].request).get(), .bits = place(i)};
  filler_.fill(jobs);

  for (size_t i = 0; i < rows.size(); ++i) {
    if (!jobs[i].error.empty()) {
      failures.push_back(scheduler_.abort(rows[i].request, failure_text(jobs[i].error)));
      matchers_.erase(rows[i].request);
    } else if (jobs[i].needed) {
      if (masks_.rows.size() != i) std::ranges::copy(jobs[i].bits, place(masks_.rows.size()).begin());
      masks_.rows.push_back(rows[i].row);
    }
  }
  masks_.bits.resize(masks_.rows.size() * words_);
  return masks_;
}

}  // namespace quire
