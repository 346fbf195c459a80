#include "support/fake_matcher.h"

#include <algorithm>

#include "base/error.h"

namespace quire {

struct GrammarMatcher::State {
  std::shared_ptr<const Grammar> grammar;
  MatcherOptions options;
  std::vector<int32_t> output;
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> grammar, MatcherOptions options)
    : state_(std::make_unique<State>(State{std::move(grammar), std::move(options)})) {}

GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::accept(int32_t token) {
  const Grammar& grammar = *state_->grammar;
  if (std::ssize(state_->output) == grammar.rejects_at || !grammar.allows(state_->output, token)) return false;
  state_->output.push_back(token);
  return true;
}

bool GrammarMatcher::fill(std::span<uint32_t> bits) {
  const Grammar& grammar = *state_->grammar;
  if (grammar.on_fill) grammar.on_fill();
  if (std::ssize(state_->output) == grammar.throws_at) fail("a dead end");
  if (std::ssize(state_->output) < grammar.free) return false;
  std::ranges::fill(bits, 0);
  for (int32_t token = 0; token < std::ssize(bits) * 32; ++token) {
    if (grammar.allows(state_->output, token)) bits[token / 32] |= 1U << (token % 32);
  }
  return true;
}

bool GrammarMatcher::finished() const { return std::ssize(state_->output) == state_->grammar->length; }

}  // namespace quire
