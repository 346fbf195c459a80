#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "jinja/value.h"

namespace quire::jinja {

struct Token {
  enum class Type { text, begin_print, begin_statement, end_tag, name, literal, symbol, end };

  Type type;
  int line;
  std::string spelling;
  Value value;  // of a text or a literal
};

// Drops comments, and white space as Jinja does with trim_blocks and lstrip_blocks. The last token is an `end`.
std::vector<Token> tokenize(std::string_view source);

[[noreturn]] void fail_at(int line, std::string_view message);

}  // namespace quire::jinja
