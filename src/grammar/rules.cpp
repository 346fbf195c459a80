#include "grammar/rules.h"

#include <algorithm>

namespace quire::grammar {
namespace {

constexpr size_t kMaxSize = 4 << 20;  // roughly bytes of EBNF
constexpr size_t kSymbolSize = 8;

}  // namespace

std::string literal(std::string_view text) {
  std::string out = "\"";
  for (const char byte : text) {
    if (static_cast<uint8_t>(byte) < 0x20 || byte == '"' || byte == '\\') {
      out += fmt::format("\\u{:04x}", static_cast<uint8_t>(byte));
    } else {
      out += byte;
    }
  }
  return out + '"';
}

std::string times(int64_t least, int64_t most) {
  if (most < kUnbounded) return least == 0 && most == 1 ? "?" : fmt::format("{{{},{}}}", least, most);
  return least == 0 ? "*" : least == 1 ? "+" : fmt::format("{{{},}}", least);
}

std::vector<bool> productive_rules(size_t rule_count, const std::vector<Needs>& alternatives) {
  std::vector<bool> productive(rule_count);
  std::vector<std::vector<size_t>> users(rule_count);
  std::vector<size_t> missing(alternatives.size());
  std::vector<int> ready;
  for (size_t i = 0; i < alternatives.size(); ++i) {
    missing[i] = alternatives[i].rules.size();
    for (const int rule : alternatives[i].rules) users[rule].push_back(i);
    if (missing[i] == 0) ready.push_back(alternatives[i].rule);
  }
  while (!ready.empty()) {
    const int rule = ready.back();
    ready.pop_back();
    if (productive[rule]) continue;
    productive[rule] = true;
    for (const size_t user : users[rule]) {
      if (--missing[user] == 0) ready.push_back(alternatives[user].rule);
    }
  }
  return productive;
}

void Rules::spend(size_t size) {
  size_ += size;
  if (size_ > kMaxSize) refuse("it is too complex: its grammar would exceed {} MiB", kMaxSize >> 20);
}

int Rules::add() {
  spend(kSymbolSize);
  rules_.emplace_back();
  return static_cast<int>(rules_.size()) - 1;
}

int Rules::add(Symbols alternative) {
  const int rule = add();
  extend(rule, std::move(alternative));
  return rule;
}

void Rules::extend(int rule, Symbols alternative) {
  spend(kSymbolSize);
  for (const Symbol& symbol : alternative) spend(kSymbolSize + symbol.text.size());
  rules_[rule].alternatives.push_back(std::move(alternative));
}

std::string Rules::ebnf(int root) const {
  std::vector<Needs> needs;
  for (int rule = 0; rule < std::ssize(rules_); ++rule) {
    for (const Symbols& alternative : rules_[rule].alternatives) {
      needs.push_back({.rule = rule});
      for (const Symbol& symbol : alternative) {
        if (symbol.rule >= 0) needs.back().rules.push_back(symbol.rule);
      }
    }
  }
  const std::vector<bool> productive = productive_rules(rules_.size(), needs);
  if (!productive[root]) return {};

  std::string out = fmt::format("root ::= r{}\n", root);
  std::vector<bool> seen(rules_.size());
  seen[root] = true;
  for (std::vector<int> pending{root}; !pending.empty();) {
    const Rule& rule = rules_[pending.back()];
    std::string separator = fmt::format("r{} ::=", pending.back());
    pending.pop_back();
    for (const Symbols& alternative : rule.alternatives) {
      if (std::ranges::any_of(alternative, [&](const Symbol& s) { return s.rule >= 0 && !productive[s.rule]; })) {
        continue;
      }
      out += std::exchange(separator, " |");
      if (alternative.empty()) out += " \"\"";
      for (const Symbol& symbol : alternative) {
        out += symbol.rule < 0 ? " " + symbol.text : fmt::format(" r{}{}", symbol.rule, symbol.text);
        if (symbol.rule < 0 || seen[symbol.rule]) continue;
        seen[symbol.rule] = true;
        pending.push_back(symbol.rule);
      }
    }
    out += rule.follower.empty() ? "\n" : fmt::format(" (={})\n", rule.follower);
  }
  return out;
}

}  // namespace quire::grammar
