#include "selftest/rules_reference.h"

#include <algorithm>

namespace quire::test {
namespace {

// Whether the first `count` of `part` lie in `tokens` from `at` on.
bool found(const Tokens& tokens, int64_t at, const Tokens& part, int64_t count) {
  return at >= 0 && at + count <= std::ssize(tokens) &&
         std::equal(part.begin(), part.begin() + count, tokens.begin() + at);
}

std::optional<int32_t> forced_token(const RuleCase& c) {
  if (c.budget < 0) return {};
  const Tokens history = c.history();
  int64_t at = std::ssize(history);
  while (at >= 0 && !found(history, at, c.start, std::ssize(c.start))) --at;
  if (at < 0) return {};
  const Tokens thought(history.begin() + at + std::ssize(c.start), history.end());
  for (int64_t i = 0; i < std::ssize(thought); ++i) {
    if (found(thought, i, c.end, std::ssize(c.end))) return {};
  }
  if (std::ssize(thought) < c.budget) return {};
  int64_t longest = 0;
  for (int64_t count = 1; count < std::ssize(c.end); ++count) {
    if (found(thought, std::ssize(thought) - count, c.end, count)) longest = count;
  }
  return c.end[longest];
}

}  // namespace

std::vector<double> apply_rules(const std::vector<double>& masked, const RuleCase& c) {
  std::vector<double> x = c.allowed.empty() ? masked : only(masked, c.allowed);
  for (const auto& [token, bias] : c.bias) x[token] += bias;
  const Tokens history = c.history();
  for (const int32_t token : std::set(history.begin(), history.end())) {
    x[token] = x[token] > 0 ? x[token] / c.repetition : x[token] * c.repetition;
  }
  std::map<int32_t, double> counts;
  for (const int32_t token : c.output) ++counts[token];
  for (const auto& [token, count] : counts) x[token] -= c.frequency * count + c.presence;
  for (const Tokens& word : c.bad_words) {
    const int64_t others = std::ssize(word) - 1;
    if (found(c.output, std::ssize(c.output) - others, word, others)) x[word.back()] = -kInfinity;
  }
  if (std::ssize(c.output) < c.min_tokens) {
    std::vector<double> without = x;
    for (const int32_t token : c.stops) without[token] = -kInfinity;
    if (std::ranges::max(without) > -kInfinity) x = without;
  }
  const std::optional<int32_t> forced = forced_token(c);
  return forced && (!c.mask || c.mask->contains(*forced)) ? only(masked, Tokens{*forced}) : x;
}

}  // namespace quire::test
