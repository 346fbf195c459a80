#include "text/parsers/json_scanner.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "text/parsers/format.h"
#include "text/utf8.h"

namespace quire::parsers {
namespace {

// A character of kEscaped is written as a backslash and its partner in kEscapes.
constexpr std::string_view kEscaped = "\"\\\n\r\t\b\f/", kEscapes = "\"\\nrtbf/";

bool is_control(char byte) { return static_cast<uint8_t>(byte) < 0x20; }

// Removes four hexadecimal digits.
char32_t take_code(std::string_view& json) {
  uint32_t code = 0;
  const std::string_view digits = json.substr(0, 4);
  std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
  json.remove_prefix(4);
  return code;
}

}  // namespace

bool JsonScanner::put(char byte, std::string& copy) {
  if (state_ == State::string && is_control(byte)) {
    append_escaped(copy, {&byte, 1});
    return true;
  }
  if (!advance(byte)) return false;
  copy += byte;
  return true;
}

bool JsonScanner::complete() const {
  return closers_.empty() && (state_ == State::after_value || state_ == State::zero || state_ == State::integer ||
                              state_ == State::fraction || state_ == State::exponent);
}

bool JsonScanner::advance(char byte) {
  switch (state_) {
    case State::first_item: return byte == ']' ? follow_value(byte) : start_value(byte);
    case State::value: return start_value(byte);
    case State::first_key:
    case State::key:
      if (byte == '}' && state_ == State::first_key) return follow_value(byte);
      in_key_ = byte == '"';
      return in_key_ ? go(State::string) : is_space(byte);
    case State::colon: return byte == ':' ? go(State::value) : is_space(byte);
    case State::after_value: return follow_value(byte);
    case State::string:
      if (byte == '"') return go(in_key_ ? State::colon : State::after_value);
      return go(byte == '\\' ? State::escape : State::string);
    case State::escape:
      hex_left_ = 4;
      return byte == 'u' ? go(State::hex) : kEscapes.find(byte) != std::string_view::npos && go(State::string);
    case State::hex:
      return std::isxdigit(static_cast<uint8_t>(byte)) != 0 && go(--hex_left_ == 0 ? State::string : State::hex);
    case State::literal:
      if (byte != literal_left_.front()) return false;
      literal_left_.remove_prefix(1);
      return go(literal_left_.empty() ? State::after_value : State::literal);
    case State::minus: return is_digit(byte) && go(byte == '0' ? State::zero : State::integer);
    case State::point: return is_digit(byte) && go(State::fraction);
    case State::exponent_mark:
      return byte == '+' || byte == '-' ? go(State::exponent_sign) : is_digit(byte) && go(State::exponent);
    case State::exponent_sign: return is_digit(byte) && go(State::exponent);
    case State::zero:
    case State::integer:
    case State::fraction:
    case State::exponent: return follow_digits(byte);
  }
  return false;
}

bool JsonScanner::start_value(char byte) {
  in_key_ = false;
  if (byte == '"') return go(State::string);
  if (byte == '-') return go(State::minus);
  if (is_digit(byte)) return go(byte == '0' ? State::zero : State::integer);
  if (byte == '[' || byte == '{') {
    if (depth() == kMaxDepth) return false;
    closers_ += byte == '[' ? ']' : '}';
    return go(byte == '[' ? State::first_item : State::first_key);
  }
  for (const std::string_view literal : {"true", "false", "null"}) {
    if (byte != literal.front()) continue;
    literal_left_ = literal.substr(1);
    return go(State::literal);
  }
  return is_space(byte);
}

bool JsonScanner::follow_value(char byte) {
  if (closers_.empty()) return false;
  if (byte == ',') return go(closers_.back() == '}' ? State::key : State::value);
  if (byte == closers_.back()) {
    closers_.pop_back();
  } else if (!is_space(byte)) {
    return false;
  }
  return go(State::after_value);
}

bool JsonScanner::follow_digits(char byte) {
  if (is_digit(byte)) return state_ != State::zero;
  if (byte == '.' && (state_ == State::zero || state_ == State::integer)) return go(State::point);
  if ((byte == 'e' || byte == 'E') && state_ != State::exponent) return go(State::exponent_mark);
  return follow_value(byte);
}

std::optional<std::string> as_json(std::string_view text) {
  JsonScanner scanner;
  std::string copy;
  const bool taken = std::ranges::all_of(text, [&](char byte) { return scanner.put(byte, copy); });
  if (!taken || !scanner.complete()) return std::nullopt;
  return copy;
}

void append_escaped(std::string& json, std::string_view text) {
  for (const char byte : text) {
    if (byte != '"' && byte != '\\' && !is_control(byte)) {
      json += byte;
    } else if (const size_t known = kEscaped.find(byte); known != std::string_view::npos) {
      json += {'\\', kEscapes[known]};
    } else {
      json += {'\\', 'u', '0', '0', byte < 0x10 ? '0' : '1', "0123456789abcdef"[byte & 0xF]};
    }
  }
}

std::string quote(std::string_view text) {
  std::string json = "\"";
  append_escaped(json, text);
  return json + '"';
}

std::optional<std::string> unquote(std::string_view json) {
  if (!json.starts_with('"') || !as_json(json)) return std::nullopt;
  json = json.substr(1, json.size() - 2);
  const auto take = [&] {
    const char byte = json.front();
    json.remove_prefix(1);
    return byte;
  };
  std::string plain;
  while (!json.empty()) {
    if (const char byte = take(); byte != '\\') {
      plain += byte;
    } else if (const char escape = take(); escape != 'u') {
      plain += kEscaped[kEscapes.find(escape)];
    } else {
      char32_t code = take_code(json);
      if (code >> 10 == 0xD800 >> 10 && json.starts_with("\\u")) {
        json.remove_prefix(2);
        const char32_t low = take_code(json);
        if (low >> 10 == 0xDC00 >> 10) code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
      }
      if (code >= 0xD800 && code < 0xE000) return std::nullopt;
      text::append_character(plain, code);
    }
  }
  return plain;
}

}  // namespace quire::parsers
