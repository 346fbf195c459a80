#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace quire::grammar {

// As a count or a length: no upper bound. Sums and products stop here.
inline constexpr int64_t kUnbounded = (int64_t{1} << 31) - 1;

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw RequestError(fmt::format(format, std::forward<Args>(args)...));
}

// EBNF for exactly this UTF-8 text, and for a repetition's suffix.
std::string literal(std::string_view text);
std::string times(int64_t least, int64_t most);

// One alternative of a rule, reduced to the rules that it cannot do without.
struct Needs {
  int rule = 0;
  std::vector<int> rules;
};

// Which rules match any text at all.
std::vector<bool> productive_rules(size_t rule_count, const std::vector<Needs>& alternatives);

// A piece of EBNF, or a rule with an optional suffix.
struct Symbol {
  Symbol(std::string ebnf) : text(std::move(ebnf)) {}
  Symbol(int id, std::string suffix = {}) : rule(id), text(std::move(suffix)) {}

  int rule = -1;
  std::string text;
};
using Symbols = std::vector<Symbol>;

// A context-free grammar under construction. A rule may be left with no way to match.
class Rules {
 public:
  int add();
  int add(Symbols alternative);
  void extend(int rule, Symbols alternative);

  // A character class that holds whatever can follow the rule. It only makes masks cheaper.
  void set_follower(int rule, std::string characters) { rules_[rule].follower = std::move(characters); }

  // Leaves out every alternative that cannot be finished, so that no output leads to a dead end. Empty if nothing is
  // left of `root`.
  std::string ebnf(int root) const;

 private:
  struct Rule {
    std::vector<Symbols> alternatives;
    std::string follower;
  };

  void spend(size_t size);

  std::vector<Rule> rules_;
  size_t size_ = 0;
};

}  // namespace quire::grammar
