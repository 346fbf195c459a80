#include "grammar/strings.h"

#include <algorithm>

#include "grammar/regex.h"
#include "grammar/xgrammar.h"
#include "text/utf8.h"

namespace quire::grammar {
namespace {

// xgrammar counts quickly only in a run of one character class, so a bounded string is a series of such runs with
// escapes between them. Its length is divided into this many strides, and an escape uses up the rest of its stride.
constexpr int64_t kStrides = 8;

// A long string may instead have an escape on every line, if its lines are no longer than this.
constexpr int64_t kLine = 128;

// A least length up to this gets a rule for each character.
constexpr int64_t kMaxSpelled = 32;

// A character that needs no escape. The quick count needs a negated class.
constexpr const char* kPlain = R"([^\u0000-\u001f\ud800-\udfff"\\])";

}  // namespace

std::string format_pattern(const std::string& format) {
  // xgrammar's expressions for these allow 31 February, a 61st second and octets with leading zeros.
  constexpr std::string_view kDate =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
      R"(|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29))";
  constexpr std::string_view kTime = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  if (format == "date") return std::string(kDate);
  if (format == "time") return std::string(kTime);
  if (format == "date-time") return fmt::format("{}T{}", kDate, kTime);
  if (format == "ipv4") return fmt::format(R"(({0}\.){{3}}{0})", R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))");

  // Its expressions for these make every mask a search of the vocabulary.
  constexpr std::string_view kLabel = "[a-z0-9]+(-[a-z0-9]+)*";
  if (format == "hostname") return fmt::format(R"({0}(\.{0})*)", kLabel);
  if (format == "email") return fmt::format(R"([\w%+-]+(\.[\w%+-]+)*@{0}(\.{0})+)", kLabel);
  return builtin_format(format);
}

StringRules::StringRules(Rules& rules) : rules_(rules), plain_(kPlain), escape_(rules.add()), any_rest_(rules.add()) {
  // Half of a surrogate pair is no character.
  rules_.extend(escape_, {std::string(R"(["\\/bfnrt])")});
  rules_.extend(escape_, {std::string(R"("u" ([0-9a-cA-Ce-fE-F] [0-9a-fA-F]{3} | [dD] [0-7] [0-9a-fA-F]{2} |)"
                                      R"( [dD] [89abAB] [0-9a-fA-F]{2} "\\u" [dD] [c-fC-F] [0-9a-fA-F]{2}))")});
  rules_.extend(any_rest_, {literal("\"")});
  rules_.extend(any_rest_, {plain_, any_rest_});
  rules_.extend(any_rest_, {literal("\\"), escape_, any_rest_});
  rules_.set_follower(any_rest_, R"([,:}\] \n\r\t])");
}

int StringRules::of_length(int64_t shortest, int64_t longest) {
  if (shortest > longest) return rules_.add();
  const int64_t stride = longest < kUnbounded ? (longest + kStrides - 1) / kStrides : 0;
  const int rule = rules_.add({literal("\""), rest(shortest, longest, stride)});
  if (shortest <= kStrides && longest > kLine * (kStrides + 1) && longest < kUnbounded) {
    const std::string run = plain_ + times(0, kLine - 1);
    const int line = rules_.add({run, literal("\\"), escape_});
    rules_.extend(rule, {literal("\""), {line, times(kStrides, longest / kLine - 1)}, run, literal("\"")});
  }
  return rule;
}

int StringRules::rest(int64_t shortest, int64_t longest, int64_t stride) {
  if (shortest == 0 && longest == kUnbounded) return any_rest_;
  const auto [known, added] = rests_.try_emplace({shortest, longest, stride}, -1);
  if (!added) return known->second;
  const int rule = known->second = rules_.add();
  if (shortest > longest) return rule;
  if (longest == kUnbounded) {
    if (shortest > kMaxSpelled) return known->second = rest(shortest, kUnbounded - 1, kUnbounded / kStrides);
    const int next = rest(shortest - 1, longest, 0);
    rules_.extend(rule, {plain_, next});
    rules_.extend(rule, {literal("\\"), escape_, next});
    return rule;
  }
  rules_.extend(rule, {plain_ + times(shortest, longest), literal("\"")});
  for (int64_t first = 0; first < longest; first += stride) {
    const int64_t used = std::min(first + stride, longest);
    const int next = rest(std::max<int64_t>(shortest - first - 1, 0), longest - used, stride);
    rules_.extend(rule, {plain_ + times(first, used - 1), literal("\\"), escape_, next});
  }
  return rule;
}

int StringRules::other_than(const std::vector<std::string>& excluded) {
  struct Node {
    int rule = 0;
    bool excluded = false;
    std::map<char32_t, size_t> children;
  };
  std::vector<Node> trie{{.rule = rules_.add()}};
  for (const std::string& word : excluded) {
    size_t node = 0;
    for (size_t at = 0; at < word.size();) {
      const auto [child, added] = trie[node].children.try_emplace(text::read_character(word, at), trie.size());
      node = child->second;
      if (added) trie.push_back({.rule = rules_.add()});
    }
    trie[node].excluded = true;
  }
  for (const Node& node : trie) {
    Characters taken;
    for (const auto& [character, child] : node.children) {
      taken.emplace_back(character, character);
      rules_.extend(node.rule, {one_of({taken.back()}, true), trie[child].rule});
    }
    rules_.extend(node.rule, {one_of(complement(taken), true), any_rest_});
    if (!node.excluded) rules_.extend(node.rule, {literal("\"")});
  }
  return rules_.add({literal("\""), trie[0].rule});
}

}  // namespace quire::grammar
