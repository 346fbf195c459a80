#include "grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "grammar/rules.h"
#include "text/utf8.h"

namespace quire::grammar {
namespace {

using Kind = Regex::Kind;

constexpr char32_t kLastAscii = 0x7F, kLastCharacter = 0x10FFFF;
constexpr int64_t kUnrolledCount = 128;
constexpr int64_t kFewEscapes = 8;
constexpr int kMaxDepth = 100;
constexpr size_t kMaxBytes = 256 << 10;

int64_t ceiling(int64_t a, int64_t b) { return (a + b - 1) / b; }

Characters needing_escapes() { return {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}}; }

Characters joined(Characters a, const Characters& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Characters without(const Characters& a, const Characters& b) { return complement(joined(complement(a), b)); }

Regex character(Characters characters) {
  return {.kind = Kind::character, .characters = std::move(characters), .min_length = 1, .max_length = 1};
}

Regex group(Kind kind, std::vector<Regex> parts) {
  if (parts.size() == 1) return std::move(parts[0]);
  Regex out{.kind = kind, .parts = std::move(parts), .min_length = kind == Kind::choice ? kUnbounded : 0};
  for (const Regex& part : out.parts) {
    const bool sum = kind == Kind::sequence;
    out.min_length = sum ? std::min(kUnbounded, out.min_length + part.min_length)  //
                         : std::min(out.min_length, part.min_length);
    out.max_length = sum ? std::min(kUnbounded, out.max_length + part.max_length)  //
                         : std::max(out.max_length, part.max_length);
  }
  return out;
}

Regex repeat(Regex part, int64_t least, int64_t most) {
  Regex out{.kind = Kind::repeat, .min_count = least, .max_count = most};
  out.min_length = std::min(kUnbounded, part.min_length * least);
  out.max_length = std::min(kUnbounded, part.max_length * most);
  out.parts.push_back(std::move(part));
  return out;
}

Regex any_text() { return repeat(character(complement({})), 0, kUnbounded); }

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {
    if (text_.size() > kMaxBytes) error("it is longer than 256 KiB");
    if (text::valid_length(text_) != text_.size()) error("it is not UTF-8");
  }

  // Takes those at the start, and leaves the rest to `whole`.
  std::vector<Condition> lookaheads() {
    std::vector<Condition> out;
    if (has_lookahead(text_)) takes("^");
    while (takes("(?=") || takes("(?!")) {
      unwanted_ = text_[at_ - 1] == '!';
      out.push_back({choice(1), !unwanted_});
      if (!takes(")")) error("unclosed '('");
      check_anchors(out.back().regex, true, true);
    }
    unwanted_ = false;
    after_lookahead_ = !out.empty();
    return out;
  }

  Regex whole() {
    Regex out = choice(0);
    if (at_ < text_.size()) error("unmatched ')'");
    check_anchors(out, true, true);
    return out;
  }

  bool has_start = false, has_end = false;

 private:
  [[noreturn]] void error(std::string_view reason) const {
    refuse("regular expression {:?}: {}", text_.substr(0, 200), reason);
  }

  bool sees(std::string_view what) const { return text_.substr(at_).starts_with(what); }
  bool takes(std::string_view what) {
    if (!sees(what)) return false;
    at_ += what.size();
    return true;
  }
  char32_t next() {
    if (at_ == text_.size()) error("it ends inside an escape, a class or a group");
    return text::read_character(text_, at_);
  }
  std::optional<int64_t> number(int base, size_t max_digits) {
    const std::string_view digits = text_.substr(at_, max_digits);
    uint64_t value = kUnbounded;  // what an overflow leaves
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), value, base).ptr;
    if (end == digits.data()) return {};
    at_ += static_cast<size_t>(end - digits.data());
    return std::min<uint64_t>(value, kUnbounded);
  }

  void check_anchors(const Regex& node, bool first, bool last) const {
    if ((node.kind == Kind::start && !first) || (node.kind == Kind::end && !last)) {
      error("'^' and '$' are supported only at the ends");
    }
    const bool once = node.max_count <= 1, ordered = node.kind == Kind::sequence;
    for (const Regex& part : node.parts) {
      check_anchors(part, first && once && (!ordered || &part == &node.parts.front()),
                    last && once && (!ordered || &part == &node.parts.back()));
    }
  }

  Regex choice(int depth) {
    if (depth > kMaxDepth) error("its groups are nested more than 100 deep");
    std::vector<Regex> options;
    do {
      std::vector<Regex> parts;
      while (at_ < text_.size() && !sees("|") && !sees(")")) parts.push_back(repeated(atom(depth)));
      options.push_back(group(Kind::sequence, std::move(parts)));
    } while (takes("|"));
    if (depth == 0 && after_lookahead_ && options.size() > 1) error("a lookahead in one alternative is not supported");
    return group(Kind::choice, std::move(options));
  }

  Regex repeated(Regex part) {
    int64_t least = 0, most = kUnbounded;
    const size_t start = at_;
    if (takes("+")) {
      least = 1;
    } else if (takes("?")) {
      most = 1;
    } else if (takes("{")) {
      const auto first = number(10, text_.size());
      const bool range = takes(",");
      least = first.value_or(0);
      most = range ? number(10, text_.size()).value_or(kUnbounded) : least;
      if (!(first || range) || !takes("}")) {  // a plain brace
        at_ = start;
        return part;
      }
      if (least > most || least == kUnbounded) error("a repetition count is out of range");
    } else if (!takes("*")) {
      return part;
    }
    takes("?");  // laziness does not change which texts match
    if (sees("{") && at_ + 1 < text_.size() && std::isdigit(static_cast<uint8_t>(text_[at_ + 1])) != 0) {
      error("a repetition is repeated");
    }
    return repeat(std::move(part), least, most);
  }

  Regex atom(int depth) {
    if (takes("^") || takes("\\A")) return has_start = true, Regex{.kind = Kind::start};
    if (takes("$") || takes("\\Z") || takes("\\z")) return has_end = true, Regex{.kind = Kind::end};
    if (takes(".")) return character(complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    if (sees("*") || sees("+") || sees("?")) error("there is nothing to repeat");
    if (!takes("(")) {
      Characters found = without(takes("[") ? bracket() : item(false), {{0xD800, 0xDFFF}});
      if (found.empty()) error("a character class is empty");
      return character(std::move(found));
    }
    if (sees("?=") || sees("?!")) error("a lookahead is not supported, except at the start");
    if (sees("?<=") || sees("?<!")) error("lookbehind is not supported");
    if (takes("?<") || takes("?P<")) {
      while (!takes(">")) next();
    } else if (!takes("?:") && sees("?")) {
      error("group flags are not supported");
    }
    Regex inner = choice(depth + 1);
    if (!takes(")")) error("unclosed '('");
    return inner;
  }

  Characters bracket() {
    const bool negated = takes("^");
    const auto single = [](const Characters& c) { return c.size() == 1 && c[0].first == c[0].second; };
    Characters all;
    if (sees("]")) error("a character class is empty");
    while (!takes("]")) {
      Characters found = item(negated);
      if (single(found) && !sees("-]") && takes("-")) {
        const Characters last = item(negated);
        if (!single(last) || last[0].first < found[0].first) error("a character range is out of order");
        found[0].second = last[0].first;
      }
      all.insert(all.end(), found.begin(), found.end());
    }
    return negated ? complement(all) : all;
  }

  // Dialects differ on which characters are spaces, so the doubtful ones count as neither space nor non-space.
  Characters item(bool negated) {
    static const Characters digit{{'0', '9'}}, word{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const Characters space{{'\t', '\r'}, {' ', ' '}};
    static const Characters doubtful = joined(space, {{0x1C, 0x1F},
                                                      {0x85, 0x85},
                                                      {0xA0, 0xA0},
                                                      {0x1680, 0x1680},
                                                      {0x2000, 0x200A},
                                                      {0x2028, 0x2029},
                                                      {0x202F, 0x202F},
                                                      {0x205F, 0x205F},
                                                      {0x3000, 0x3000},
                                                      {0xFEFF, 0xFEFF}});
    if (takes("\\d")) return digit;
    if (takes("\\D")) return complement(digit);
    if (takes("\\w")) return word;
    if (takes("\\W")) return complement(word);
    if (takes("\\s")) return negated != unwanted_ ? doubtful : space;
    if (takes("\\S")) return complement(negated != unwanted_ ? space : doubtful);
    const char32_t found = takes("\\") ? escaped() : next();
    return {{found, found}};
  }

  char32_t escaped() {
    const char32_t name = next();
    if (name > kLastAscii || std::isalnum(static_cast<int>(name)) == 0) return name;
    if (const size_t index = std::string_view("tnvfr").find(static_cast<char>(name)); index != std::string::npos) {
      return static_cast<char32_t>('\t' + index);
    }
    if (name == '0') return 0;
    if (name != 'x' && name != 'u' && name != 'U') {
      error(fmt::format("\\{} is not supported", static_cast<char>(name)));
    }
    const bool braced = takes("{");
    const size_t start = at_, digits = braced || name == 'U' ? 8 : name == 'u' ? 4 : 2;
    const int64_t value = number(16, digits).value_or(kUnbounded);
    if (value > kLastCharacter || !(braced ? takes("}") : at_ == start + digits)) error("a character code is broken");
    return static_cast<char32_t>(value);
  }

  std::string_view text_;
  size_t at_ = 0;
  bool unwanted_ = false;  // inside a negative lookahead
  bool after_lookahead_ = false;
};

std::optional<Regex> fit_sequence(std::vector<Regex> parts, int64_t missing, int64_t spare) {
  std::vector<Regex*> flexible;
  for (Regex& part : parts) {
    if (part.max_length > part.min_length) flexible.push_back(&part);
  }
  std::ranges::stable_sort(flexible, {}, [](const Regex* part) { return part->max_length - part->min_length; });
  auto left = std::ssize(flexible);
  for (Regex* part : flexible) {
    const int64_t base = part->min_length;
    const int64_t longest = spare >= kUnbounded ? kUnbounded : std::min(part->max_length, base + spare / left);
    // The most flexible part comes last, and makes up the length.
    auto fitted = part->fit(--left == 0 ? base + std::max<int64_t>(missing, 0) : base, longest);
    if (!fitted) return {};
    if (spare < kUnbounded) spare -= fitted->max_length - base;
    *part = std::move(*fitted);
  }
  return group(Kind::sequence, std::move(parts));
}

std::optional<Regex> fit_repeat(const Regex& node, int64_t shortest, int64_t longest) {
  constexpr int64_t kFewRepeats = 3;
  const Regex& part = node.parts[0];
  int64_t most = node.max_count;
  if (longest < kUnbounded) {
    const int64_t wanted = std::max({longest / part.max_length, kFewRepeats, node.min_count});
    most = std::min({most, wanted, longest / std::max<int64_t>(part.min_length, 1)});
  }
  if (most == 0) return shortest == 0 ? std::optional(Regex{}) : std::nullopt;
  auto fitted = part.fit(ceiling(shortest, most), longest < kUnbounded ? longest / most : kUnbounded);
  if (!fitted) return {};
  const int64_t least = std::max(node.min_count, shortest == 0 ? 0 : ceiling(shortest, fitted->min_length));
  return least <= most ? std::optional(repeat(std::move(*fitted), least, most)) : std::nullopt;
}

}  // namespace

Characters complement(Characters characters) {
  std::ranges::sort(characters);
  Characters out;
  char32_t next = 0;
  for (const auto& [first, last] : characters) {
    if (first > next) out.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) out.emplace_back(next, kLastCharacter);
  return out;
}

std::string one_of(const Characters& characters, bool in_json) {
  const Characters whole = without(characters, {{0xD800, 0xDFFF}});
  const Characters plain = in_json ? without(whole, needing_escapes()) : whole;
  std::string out;
  if (plain.size() == 1 && plain[0].first == plain[0].second) {
    text::append_character(out, plain[0].first);
    out = literal(out);
  } else if (!plain.empty()) {
    // xgrammar counts the repeats of a negated class quickly.
    const Characters others = without(complement(plain), {{0xD800, 0xDFFF}});
    const bool negated = !others.empty() && plain.back().second == kLastCharacter;
    for (const auto& [first, last] : negated ? others : plain) {
      out += fmt::format("\\U{:08x}-\\U{:08x}", static_cast<uint32_t>(first), static_cast<uint32_t>(last));
    }
    out = (negated ? "[^" : "[") + out + "]";
  }
  if (!in_json) return out;

  constexpr std::string_view kEscaped = "\"\\\n\r\t", kNames = "\"\\nrt";
  std::string names;
  for (size_t i = 0; i < kEscaped.size(); ++i) {
    const char32_t wanted = static_cast<uint8_t>(kEscaped[i]);
    if (std::ranges::any_of(whole, [&](auto range) { return range.first <= wanted && wanted <= range.second; })) {
      names += fmt::format("\\u{:04x}", static_cast<uint8_t>(kNames[i]));
    }
  }
  if (!names.empty()) return fmt::format(R"(({}{}"\\" [{}]))", out, out.empty() ? "" : " | ", names);
  return out.empty() ? literal(fmt::format("\\u{:04x}", static_cast<uint32_t>(whole.at(0).first))) : out;
}

bool has_lookahead(std::string_view expression) {
  if (expression.starts_with('^')) expression.remove_prefix(1);
  return expression.starts_with("(?=") || expression.starts_with("(?!");
}

std::vector<Condition> conditions_of(std::string_view expression, bool search) {
  Parser parser(expression);
  std::vector<Condition> out = parser.lookaheads();
  std::vector<Regex> parts;
  if (search && out.empty()) parts.push_back(any_text());
  parts.push_back(parser.whole());
  if (!search) parts.push_back({.kind = Kind::end});
  out.push_back({group(Kind::sequence, std::move(parts))});
  return out;
}

Regex Regex::parse(std::string_view expression) { return Parser(expression).whole(); }

std::optional<Regex> Regex::parse_pattern(std::string_view expression, int64_t shortest, int64_t longest) {
  Parser parser(expression);
  const Regex core = parser.whole();
  if (parser.has_start == parser.has_end) {
    auto fitted = core.fit(shortest, longest);
    if (fitted || parser.has_end) return fitted;
  }
  return group(Kind::sequence, parser.has_end ? std::vector{any_text(), core} : std::vector{core, any_text()})
      .fit(shortest, longest);
}

std::optional<Regex> Regex::fit(int64_t shortest, int64_t longest) const {
  if (shortest <= min_length && max_length <= longest) return *this;
  if (shortest > longest || min_length > longest || max_length < shortest) return {};
  if (kind == Kind::repeat) return fit_repeat(*this, shortest, longest);
  if (kind == Kind::sequence) {
    return fit_sequence(parts, shortest - min_length, longest < kUnbounded ? longest - min_length : kUnbounded);
  }
  std::vector<Regex> options;
  for (const Regex& part : parts) {
    if (auto fitted = part.fit(shortest, longest)) options.push_back(std::move(*fitted));
  }
  return options.empty() ? std::nullopt : std::optional(group(Kind::choice, std::move(options)));
}

bool Regex::uses_only(std::string_view ascii) const {
  Characters allowed;
  for (const char byte : ascii) allowed.emplace_back(byte, byte);
  return without(characters, allowed).empty() &&
         std::ranges::all_of(parts, [&](const Regex& part) { return part.uses_only(ascii); });
}

std::string Regex::ebnf(bool in_json) const {
  if (max_length == 0) return literal("");
  if (kind == Kind::character) return one_of(characters, in_json);
  if (kind == Kind::repeat) {
    // A long counted run is cheap only for a bare class, so it goes without the characters that need an escape.
    const Characters plain = without(parts[0].characters, needing_escapes());
    const bool bare = in_json && !plain.empty() && (max_count < kUnbounded ? max_count : min_count) > kFewEscapes;
    const std::string part = bare ? one_of(plain, false) : parts[0].ebnf(in_json);
    // Past the count that it unrolls, xgrammar's masks take a bare class with ranges beyond ASCII for a wider one.
    if (parts[0].kind == Kind::character && !part.starts_with("[^") && part.starts_with('[') &&
        parts[0].characters.back().second > kLastAscii &&
        (max_count < kUnbounded ? max_count : min_count) > kUnrolledCount) {
      return fmt::format("({0} | {0}){1}", part, times(min_count, max_count));
    }
    return (parts[0].kind == Kind::character ? part : "(" + part + ")") + times(min_count, max_count);
  }
  std::string out;
  for (const Regex& part : parts) {
    if (kind == Kind::sequence && part.max_length == 0) continue;
    if (!out.empty()) out += kind == Kind::choice ? " | " : " ";
    out += part.ebnf(in_json);
  }
  return kind == Kind::choice ? "(" + out + ")" : out;
}

}  // namespace quire::grammar
