#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/parsers/json_scanner.h"

namespace quire::parsers {

// Translates a Python literal to JSON, a byte at a time. JSON's own true, false and null are taken too.
class PythonLiteral {
 public:
  // With `keywords` the text is a call's arguments, (a=1, b="x"), and becomes an object.
  explicit PythonLiteral(bool keywords = false) : keywords_(keywords) {}

  // False if the byte cannot come next. What it has added to `json` is still the start of a valid value.
  bool put(char byte, std::string& json);

  // Whether the last bracket has closed.
  bool complete() const { return scanner_.complete(); }

 private:
  enum class State : uint8_t { between, word, one_quote, two_quotes, string, escape, code };

  bool between(char byte, std::string& json);
  bool end_word(std::string& json);
  bool in_string(char byte, std::string& json);
  bool escape(char byte, std::string& json);
  bool in_code(char byte, std::string& json);
  bool end_code(std::string& json);
  bool write(std::string_view text, std::string& json);
  bool write_text(std::string_view text, std::string& json);
  bool write_comma(std::string& json);

  bool keywords_;
  State state_ = State::between;
  JsonScanner scanner_;  // checks the structure of what is written
  bool comma_ = false;   // held, since Python allows one before a closing bracket
  std::string word_;     // a name or number, or the digits of an escape
  char quote_ = 0;
  size_t quotes_needed_ = 1, quotes_seen_ = 0;  // to end the string
  int code_base_ = 0;
  size_t code_digits_ = 0;
};

// The JSON for a whole list, tuple or dict.
std::optional<std::string> python_to_json(std::string_view text);

// The JSON for a decimal number that may have a plus sign, leading zeros, underscores or a bare point.
std::optional<std::string> number_to_json(std::string_view text);

}  // namespace quire::parsers
