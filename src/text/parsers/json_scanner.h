#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace quire::parsers {

// Follows one JSON value, a byte at a time, and copies it.
class JsonScanner {
 public:
  static constexpr size_t kMaxDepth = 128;

  // False, with nothing copied, if the byte cannot come next. Models write raw line breaks in strings, so a control
  // character there is taken, and copied as its escape.
  bool put(char byte, std::string& copy);

  // Whether the bytes so far are a whole value. A number may still grow.
  bool complete() const;

  bool expects_key() const { return state_ == State::first_key || state_ == State::key; }
  bool expects_value() const { return state_ == State::first_item || state_ == State::value; }
  size_t depth() const { return closers_.size(); }

 private:
  enum class State : uint8_t {
    value,
    first_item,
    first_key,
    key,
    colon,
    after_value,
    string,
    escape,
    hex,
    literal,
    minus,
    zero,
    integer,
    point,
    fraction,
    exponent_mark,
    exponent_sign,
    exponent,
  };

  bool advance(char byte);
  bool start_value(char byte);
  bool follow_value(char byte);
  bool follow_digits(char byte);
  bool go(State state) {
    state_ = state;
    return true;
  }

  State state_ = State::value;
  bool in_key_ = false;
  int hex_left_ = 0;
  std::string_view literal_left_;
  std::string closers_;  // of the open arrays and objects
};

// The text, if it is exactly one JSON value.
std::optional<std::string> as_json(std::string_view text);

// Adds text as it is written inside a JSON string.
void append_escaped(std::string& json, std::string_view text);
std::string quote(std::string_view text);

// Nothing if `json` is no string, or holds half a surrogate pair.
std::optional<std::string> unquote(std::string_view json);

}  // namespace quire::parsers
