#include "text/parsers/python_literal.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "text/parsers/format.h"
#include "text/utf8.h"

namespace quire::parsers {

bool PythonLiteral::put(char byte, std::string& json) {
  switch (state_) {
    case State::between: return between(byte, json);
    case State::word:
      if (!is_word(byte)) return end_word(json) && between(byte, json);
      word_ += byte;
      return true;
    case State::one_quote:
      state_ = byte == quote_ ? State::two_quotes : State::string;
      return byte == quote_ || in_string(byte, json);
    case State::two_quotes:
      if (byte == quote_) {
        state_ = State::string;
        quotes_needed_ = 3;
        return true;
      }
      state_ = State::between;
      return write("\"", json) && between(byte, json);
    case State::string: return in_string(byte, json);
    case State::escape: return escape(byte, json);
    case State::code: return in_code(byte, json);
  }
  return false;
}

bool PythonLiteral::between(char byte, std::string& json) {
  if (complete()) return false;
  if (is_space(byte)) return true;
  if (is_word(byte)) {
    state_ = State::word;
    word_ = byte;
    return comma_ || scanner_.expects_key() || scanner_.expects_value();
  }
  const bool among_keywords = keywords_ && scanner_.depth() == 1;
  switch (byte) {
    case ',': return !std::exchange(comma_, true);
    case '=':
    case ':': return !comma_ && among_keywords == (byte == '=') && write(": ", json);
    case '(': return write_comma(json) && write(keywords_ && scanner_.depth() == 0 ? "{" : "[", json);
    case '[':
    case '{': return write_comma(json) && write({&byte, 1}, json);
    case ')': comma_ = false; return write(among_keywords ? "}" : "]", json);
    case ']':
    case '}': comma_ = false; return !among_keywords && write({&byte, 1}, json);
    case '"':
    case '\'':
      state_ = State::one_quote;
      quote_ = byte;
      quotes_needed_ = 1;
      return write_comma(json) && write("\"", json);
    default: return false;
  }
}

bool PythonLiteral::end_word(std::string& json) {
  state_ = State::between;
  if (!write_comma(json)) return false;
  if (scanner_.expects_key()) return write(quote(word_), json);
  if (word_ == "True" || word_ == "true") return write("true", json);
  if (word_ == "False" || word_ == "false") return write("false", json);
  if (word_ == "None" || word_ == "null") return write("null", json);
  const auto number = number_to_json(word_);
  return number && write(*number, json);
}

bool PythonLiteral::in_string(char byte, std::string& json) {
  if (byte == quote_) {
    if (++quotes_seen_ < quotes_needed_) return true;
    quotes_seen_ = 0;
    state_ = State::between;
    return write("\"", json);
  }
  if (!write_text(std::string(std::exchange(quotes_seen_, 0), quote_), json)) return false;
  if (byte != '\\') return write_text({&byte, 1}, json);
  state_ = State::escape;
  return true;
}

bool PythonLiteral::escape(char byte, std::string& json) {
  constexpr std::string_view kEscapes = "\\'\"abfnrtv", kEscaped = "\\'\"\a\b\f\n\r\t\v";
  const bool octal = byte >= '0' && byte <= '7';
  if (octal || byte == 'x' || byte == 'u' || byte == 'U') {
    state_ = State::code;
    code_base_ = octal ? 8 : 16;
    code_digits_ = octal ? 3 : byte == 'x' ? 2 : byte == 'u' ? 4 : 8;
    word_.assign(octal ? 1 : 0, byte);
    return true;
  }
  state_ = State::string;
  const size_t known = kEscapes.find(byte);
  if (known != std::string_view::npos) return write_text(kEscaped.substr(known, 1), json);
  return byte == '\n' || write_text(std::string{'\\', byte}, json);
}

bool PythonLiteral::in_code(char byte, std::string& json) {
  const bool digit = code_base_ == 8 ? byte >= '0' && byte <= '7' : std::isxdigit(static_cast<uint8_t>(byte)) != 0;
  if (!digit) return code_base_ == 8 && end_code(json) && in_string(byte, json);
  word_ += byte;
  return word_.size() < code_digits_ || end_code(json);
}

bool PythonLiteral::end_code(std::string& json) {
  state_ = State::string;
  uint32_t code = 0;
  std::from_chars(word_.data(), word_.data() + word_.size(), code, code_base_);
  if (code > 0x10FFFF) return false;
  // Half a surrogate pair has no UTF-8, but JSON can spell it, and joins it to the other half.
  if (code >= 0xD800 && code < 0xE000) return write("\\u" + word_.substr(word_.size() - 4), json);
  std::string character;
  text::append_character(character, code);
  return write_text(character, json);
}

bool PythonLiteral::write(std::string_view text, std::string& json) {
  return std::ranges::all_of(text, [&](char byte) { return scanner_.put(byte, json); });
}

bool PythonLiteral::write_text(std::string_view text, std::string& json) {
  std::string escaped;
  append_escaped(escaped, text);
  return write(escaped, json);
}

bool PythonLiteral::write_comma(std::string& json) { return !std::exchange(comma_, false) || write(", ", json); }

std::optional<std::string> python_to_json(std::string_view text) {
  PythonLiteral literal;
  std::string json;
  const bool taken = std::ranges::all_of(text, [&](char byte) { return literal.put(byte, json); });
  if (!taken || !literal.complete() || !(json.ends_with(']') || json.ends_with('}'))) return std::nullopt;
  return json;
}

std::optional<std::string> number_to_json(std::string_view text) {
  std::string json = text.starts_with('-') ? "-" : "";
  if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
  const auto take_digits = [&] {
    std::string digits;
    for (; !text.empty() && (is_digit(text[0]) || (text[0] == '_' && !digits.empty())); text.remove_prefix(1)) {
      if (text[0] != '_') digits += text[0];
    }
    return digits;
  };
  const std::string whole = take_digits();
  const size_t first = whole.find_first_not_of('0');
  json += first == std::string::npos ? "0" : whole.substr(first);
  std::string fraction;
  if (text.starts_with('.')) {
    text.remove_prefix(1);
    fraction = take_digits();
    json += '.';
    json += fraction.empty() ? "0" : fraction;
  }
  if (whole.empty() && fraction.empty()) return std::nullopt;
  return as_json(json.append(text));
}

}  // namespace quire::parsers
