#include "jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "jinja/unicode.h"

namespace quire::jinja {
namespace {

using Type = Token::Type;
constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kDigits = "0123456789";

bool is_name_start(char c) { return c == '_' || (c & 0x80) != 0 || is_letter(c); }

// Every line ending becomes "\n", and the last is dropped.
std::string normalize_newlines(std::string_view source) {
  std::string out;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") out += source[i] == '\r' ? '\n' : source[i];
  }
  if (out.ends_with('\n')) out.pop_back();
  return out;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != kNowhere && !one_of(tag + 1, "{%#")) tag = rest_.find('{', tag + 1);
      read_text(std::min(tag, rest_.size()));
      if (!rest_.empty()) read_tag();
    }
    add(Type::end, "the end of the template");
    return std::move(tokens_);
  }

 private:
  bool one_of(size_t at, std::string_view set) const { return at < rest_.size() && set.find(rest_[at]) != kNowhere; }

  std::string_view skip(size_t count) {
    const std::string_view skipped = rest_.substr(0, count);
    line_ += static_cast<int>(std::ranges::count(skipped, '\n'));
    rest_.remove_prefix(skipped.size());
    return skipped;
  }

  bool accept(std::string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) skip(text.size());
    return found;
  }

  void skip_spaces() { skip(rest_.size() - strip_left(rest_).size()); }

  void add(Type type, std::string_view spelling, Value value = {}) {
    tokens_.push_back({type, line_, std::string(spelling), std::move(value)});
  }

  // The `size` bytes before a tag, less the white space that the tag removes.
  void read_text(size_t size) {
    std::string_view text = rest_.substr(0, size);
    if (one_of(size + 2, "-")) {
      text = strip_right(text);
    } else if (one_of(size + 1, "%#") && !one_of(size + 2, "+")) {
      const size_t line_start = text.rfind('\n') + 1, offset = source_.size() - rest_.size();
      const bool starts_line = line_start > 0 || offset == 0 || source_[offset - 1] == '\n';
      if (starts_line && strip_left(text.substr(line_start)).empty()) text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Type::text, "text", Value::string(text));
    skip(size);
  }

  // Takes the end of a tag, if it comes next, and the white space that it removes.
  bool accept_end(std::string_view close) {
    const bool is_print = close == "}}";
    const char sign = one_of(0, is_print ? "-" : "-+") ? rest_[0] : '\0';
    if (!rest_.substr(sign ? 1 : 0).starts_with(close)) return false;
    skip(sign ? 3 : 2);
    if (sign == '-') skip_spaces();
    if (!sign && !is_print) accept("\n");
    return true;
  }

  // If the statement tag at `at` holds only `word`, the offset of its end.
  size_t match_tag(size_t at, std::string_view word) const {
    std::string_view tag = strip_left(rest_.substr(at + (one_of(at + 2, "-+") ? 3 : 2)));
    if (!tag.starts_with(word)) return kNowhere;
    tag = strip_left(tag.substr(word.size()));
    const bool ends = tag.starts_with("%}") || tag.starts_with("-%}") || tag.starts_with("+%}");
    return ends ? rest_.size() - tag.size() : kNowhere;
  }

  void read_raw() {
    if (!accept("%}")) accept_end("%}");
    size_t tag = rest_.find("{%");
    while (tag != kNowhere && match_tag(tag, "endraw") == kNowhere) tag = rest_.find("{%", tag + 1);
    if (tag == kNowhere) fail_at(line_, "'raw' has no 'endraw'");
    read_text(tag);
    skip(match_tag(0, "endraw"));
    accept_end("%}");
  }

  void read_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail_at(line_, "a comment is not closed");
    skip(end > 0 && one_of(end - 1, "-+") ? end - 1 : end);
    accept_end("#}");
  }

  void read_tag() {
    const char kind = rest_[1];
    if (const size_t end = match_tag(0, "raw"); kind == '%' && end != kNowhere) {
      skip(end);
      return read_raw();
    }
    skip(one_of(2, "-+") ? 3 : 2);
    if (kind == '#') return read_comment();
    add(kind == '%' ? Type::begin_statement : Type::begin_print, "a tag");
    const int first_line = line_;
    int braces = 0;  // inside a dict, "}}" does not end the tag
    for (skip_spaces(); braces > 0 || !accept_end(kind == '%' ? "%}" : "}}"); skip_spaces()) {
      if (rest_.empty()) fail_at(first_line, "a tag is not closed");
      braces += (rest_[0] == '{') - (rest_[0] == '}');
      read_token();
    }
    add(Type::end_tag, "the end of the tag");
  }

  void read_token() {
    if (one_of(0, kDigits)) return read_number();
    if (one_of(0, "'\"")) return read_string();
    if (is_name_start(rest_[0])) {
      size_t size = 1;
      while (size < rest_.size() && (is_name_start(rest_[size]) || one_of(size, kDigits))) ++size;
      return add(Type::name, skip(size));
    }
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (accept(symbol)) return add(Type::symbol, symbol);
    }
    if (!one_of(0, "+-*/%~[](){}<>=.:|,")) fail_at(line_, fmt::format("unexpected character '{}'", rest_[0]));
    add(Type::symbol, skip(1));
  }

  size_t end_of_digits(size_t at, std::string_view digits) const {
    while (one_of(at, digits) || (one_of(at, "_") && one_of(at + 1, digits))) ++at;
    return at;
  }

  void read_number() {
    int base = 10;
    if (rest_[0] == '0' && one_of(1, "xXoObB")) {
      base = one_of(1, "xX") ? 16 : one_of(1, "oO") ? 8 : 2;
      skip(2);
    }
    const size_t whole = end_of_digits(0, base == 16 ? "0123456789abcdefABCDEF" : kDigits);
    size_t size = whole;
    if (base == 10 && tokens_.back().spelling != ".") {  // in `a.0.1` the numbers are indices
      if (one_of(size, ".") && one_of(size + 1, kDigits)) size = end_of_digits(size + 1, kDigits);
      const size_t exponent = size + (one_of(size + 1, "+-") ? 2 : 1);
      if (one_of(size, "eE") && one_of(exponent, kDigits)) size = end_of_digits(exponent, kDigits);
    }
    std::string text(skip(size));
    std::erase(text, '_');
    const char* end = text.data() + text.size();
    uint64_t integer = 0;
    double real = 0;
    const auto result =
        size == whole ? std::from_chars(text.data(), end, integer, base) : std::from_chars(text.data(), end, real);
    if (result.ec != std::errc() || result.ptr != end) fail_at(line_, fmt::format("cannot read the number {}", text));
    add(Type::literal, "a number", size == whole ? Value::integer(integer) : Value::real(real));
  }

  // What follows a backslash.
  void read_escape(std::string& out) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv", kMeanings = "\\'\"\a\b\f\n\r\t\v";
    uint32_t code = 0;
    if (one_of(0, kLetters)) {
      out += kMeanings[kLetters.find(skip(1))];
    } else if (one_of(0, "01234567")) {
      for (int i = 0; i < 3 && one_of(0, "01234567"); ++i) code = code * 8 + (skip(1)[0] - '0');
      append_utf8(out, code);
    } else if (one_of(0, "xuU")) {
      const size_t size = accept("x") ? 2 : skip(1) == "u" ? 4 : 8;
      const std::string_view digits = skip(size);
      const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr;
      if (static_cast<size_t>(end - digits.data()) != size || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
        fail_at(line_, "an escape in a string is not a character");
      }
      append_utf8(out, code);
    } else if (one_of(0, "N")) {
      fail_at(line_, "the escape \\N{...} is not supported");
    } else if (!accept("\n")) {
      out += '\\';
    }
  }

  void read_string() {
    const int first_line = line_;
    const std::string_view quote = skip(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) fail_at(first_line, "a string is not closed");
      if (accept("\\")) {
        read_escape(text);
      } else {
        text += skip(1);
      }
    }
    add(Type::literal, "a string", Value::string(text));
  }

  std::string_view source_, rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(normalize_newlines(source)).run(); }

void fail_at(int line, std::string_view message) { fail("line {}: {}", line, message); }

}  // namespace quire::jinja
