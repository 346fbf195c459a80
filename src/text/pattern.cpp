#include "text/pattern.h"

#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/utf8.h"

namespace quire::text {
namespace {

template <auto Free>
struct FreeWith {
  void operator()(auto* object) const { Free(object); }
};

template <class T, auto Free>
using Owned = std::unique_ptr<T, FreeWith<Free>>;
using Code = Owned<pcre2_code, pcre2_code_free>;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string error_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

Code compile(std::string_view expression, int& error) {
  const Owned<pcre2_compile_context, pcre2_compile_context_free> context(pcre2_compile_context_create(nullptr));
  if (!context) throw std::bad_alloc();
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  PCRE2_SIZE offset = 0;
  return Code(pcre2_compile(units(expression), expression.size(), kOptions, &error, &offset, context.get()));
}

// Rewrites the constructs that Oniguruma and PCRE2 both accept but read differently.
class Translator {
 public:
  explicit Translator(std::string_view expression) : expression_(expression), rest_(expression) {}

  std::string run() {
    std::vector<size_t> open_groups;
    size_t atom = 0;  // where, in the output, the thing that a quantifier would repeat starts
    while (!rest_.empty()) {
      const size_t start = out_.size();
      if (const size_t length = interval_length()) {
        interval(length, atom);
        continue;
      }
      atom = start;
      if (skip("\\")) {
        escape(false);
      } else if (skip("[")) {
        character_class();
      } else if (skip("(")) {
        open_groups.push_back(start);
        group();
      } else {
        if (rest_.starts_with(')') && !open_groups.empty()) {
          atom = open_groups.back();
          open_groups.pop_back();
        }
        out_ += take_character();
      }
    }
    return out_;
  }

 private:
  [[noreturn]] void refuse(std::string_view construct) const {
    fail("{} is not supported in the regular expression {}", construct, expression_);
  }

  std::string_view take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view take_character() { return take(first_character(rest_).size()); }
  bool skip(std::string_view prefix) { return rest_.starts_with(prefix) && !take(prefix.size()).empty(); }

  size_t interval_length() const {
    if (!rest_.starts_with('{')) return 0;
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    return end != rest_.npos && end > 1 && rest_[end] == '}' ? end + 1 : 0;
  }

  // In Oniguruma {n,m}+ is not possessive and {n}? is not lazy: each is a second quantifier.
  void interval(size_t length, size_t atom) {
    const std::string_view bounds = take(length);
    out_ += bounds;
    if (rest_.starts_with('+') || (rest_.starts_with('?') && bounds.find(',') == bounds.npos)) {
      out_.insert(atom, "(?:");
      out_ += ')';
    }
  }

  void group() {
    out_ += '(';
    const auto opens = [&](std::string_view kind) { return rest_.starts_with(kind); };
    constexpr std::array kAlike{"?:", "?=", "?!", "?<", "?>", "?i:", "?-i:"};
    if (opens("*") || (opens("?") && std::ranges::none_of(kAlike, opens) && !(opens("?i)") && out_ == "("))) {
      refuse(fmt::format("({}", rest_.substr(0, 2)));
    }
  }

  // PCRE2 has no nested classes, but a plain one is only a union.
  void character_class() {
    out_ += skip("^") ? "[^" : "[";
    if (skip("]")) out_ += "\\]";
    for (int depth = 1; depth > 0;) {
      if (rest_.empty()) refuse("an unclosed [");
      for (const std::string_view construct : {"&&", "[^", "[:"}) {
        if (rest_.starts_with(construct)) refuse(fmt::format("{} within a class", construct));
      }
      if (skip("\\")) {
        escape(true);
      } else if (skip("[")) {
        ++depth;
        if (skip("-")) out_ += "\\-";
      } else if (skip("-]")) {
        out_ += "\\-";
        --depth;
      } else if (skip("]")) {
        --depth;
      } else {
        out_ += take_character();
      }
    }
    out_ += ']';
  }

  void escape(bool in_class) {
    // Outside a class Oniguruma also counts the superscripts and fractions of Latin-1.
    constexpr std::string_view kWordInClass = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
    const std::string word = fmt::format(R"({}\xB2\xB3\xB9\xBC-\xBE)", kWordInClass);
    const std::string_view letter = take_character();
    if (letter == "s" || letter == "S") {  // PCRE2's own includes U+180E
      out_ += letter == "s" ? R"(\p{White_Space})" : R"(\P{White_Space})";
    } else if (letter == "w") {
      out_ += in_class ? std::string(kWordInClass) : fmt::format("[{}]", word);
    } else if (letter == "W" && !in_class) {
      out_ += fmt::format("[^{}]", word);
    } else if (letter == "b" && !in_class) {
      out_ += fmt::format("(?:(?<=[{0}])(?![{0}])|(?<![{0}])(?=[{0}]))", word);
    } else if (letter == "h") {
      out_ += in_class ? "0-9a-fA-F" : "[0-9a-fA-F]";
    } else if (letter == "v") {
      out_ += "\\x0B";
    } else if (letter == "u") {
      out_ += fmt::format("\\x{{{}}}", take(4));
    } else if (letter == "x") {
      out_ += fmt::format("\\x{}", rest_.starts_with('{') ? take(rest_.find('}') + 1) : take(2));
    } else if ((letter == "p" || letter == "P") && rest_.starts_with('{') && rest_.find('}') != rest_.npos) {
      property(letter == "P");
    } else if (std::string_view("BCEGHKMNOPQVWXYopy").find(letter) != std::string_view::npos) {
      refuse(fmt::format("\\{}", letter));
    } else {
      out_ += fmt::format("\\{}", letter);
    }
  }

  // To PCRE2 the bare name of a script also means the characters that it shares with others.
  void property(bool negated) {
    skip("{");
    negated = negated != skip("^");
    const std::string_view name = take(rest_.find('}'));
    skip("}");
    int error = 0;
    const bool is_script = compile(fmt::format("\\p{{sc:{}}}", name), error) != nullptr;
    out_ += fmt::format("\\{}{{{}{}}}", negated ? 'P' : 'p', is_script ? "sc:" : "", name);
  }

  std::string_view expression_, rest_;
  std::string out_;
};

// One for each thread. The stack is address space, of which a match touches only what it needs.
struct MatchState {
  MatchState() {
    if (!data || !context) throw std::bad_alloc();
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
  }

  Owned<pcre2_match_data, pcre2_match_data_free> data{pcre2_match_data_create(1, nullptr)};
  Owned<pcre2_match_context, pcre2_match_context_free> context{pcre2_match_context_create(nullptr)};
  Owned<pcre2_jit_stack, pcre2_jit_stack_free> stack{pcre2_jit_stack_create(size_t{1} << 15, size_t{1} << 27, nullptr)};
};

}  // namespace

class Pattern::Regex {
 public:
  explicit Regex(std::string_view expression) {
    int error = 0;
    code_ = compile(Translator(expression).run(), error);
    if (!code_) fail("the regular expression {} cannot be used: {}", expression, error_message(error));
    jit_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;  // some systems forbid executable memory
  }

  std::optional<std::pair<size_t, size_t>> find(std::string_view text, size_t from) const {
    thread_local const MatchState state;
    // The default limit is fixed, so linear work on a long enough text would pass it.
    pcre2_set_match_limit(state.context.get(), std::min<size_t>(10'000'000 + 32 * text.size(), UINT32_MAX));
    // Checking the UTF-8 at every match would take quadratic time.
    const int result = (jit_ ? pcre2_jit_match : pcre2_match)(
        code_.get(), units(text), text.size(), from, PCRE2_NO_UTF_CHECK, state.data.get(), state.context.get());
    if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (result < 0) throw RequestError("The tokenizer's regular expression failed: " + error_message(result));
    const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(state.data.get());
    return std::pair(offsets[0], offsets[1]);
  }

 private:
  Code code_;
  bool jit_;
};

Pattern Pattern::literal(std::string_view text) {
  if (text.empty()) return regex("(?:)");
  Pattern pattern;
  pattern.literal_ = text;
  return pattern;
}

Pattern Pattern::regex(std::string_view expression) {
  Pattern pattern;
  pattern.regex_ = std::make_shared<const Regex>(expression);
  return pattern;
}

void Pattern::for_each_match(std::string_view text, FunctionRef<void(size_t, size_t)> visit) const {
  if (text.empty()) return;
  if (!regex_) {
    for (size_t at = text.find(literal_); at != text.npos; at = text.find(literal_, at + literal_.size())) {
      visit(at, at + literal_.size());
    }
    return;
  }
  size_t from = 0;
  size_t last_end = text.npos;
  while (const auto match = regex_->find(text, from)) {
    const auto [begin, end] = *match;
    if (end != last_end) {
      visit(begin, end);
      from = last_end = end;
    } else if (from < text.size()) {  // an empty match that touches the one before does not count
      from += character_length(text[from]);
    } else {
      break;
    }
  }
}

bool Pattern::occurs_in(std::string_view text) const {
  bool found = false;
  for_each_match(text, [&](size_t, size_t) { found = true; });
  return found;
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string out;
  size_t done = 0;
  for_each_match(text, [&](size_t begin, size_t end) {
    out.append(text, done, begin - done).append(replacement);
    done = end;
  });
  out.append(text, done);
  return out;
}

}  // namespace quire::text
