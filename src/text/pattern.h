#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "base/function_ref.h"

namespace quire::text {

// What a tokenizer searches a text for. Any thread may use it.
class Pattern {
 public:
  static Pattern literal(std::string_view text);

  // In the dialect of Oniguruma, as in tokenizer.json. Throws Error for what PCRE2 cannot be made to match alike.
  static Pattern regex(std::string_view expression);

  // Gives the byte offsets of each match in valid UTF-8, from left to right. Throws RequestError if the expression
  // takes too much time or memory on this text.
  void for_each_match(std::string_view text, FunctionRef<void(size_t begin, size_t end)> visit) const;

  bool occurs_in(std::string_view text) const;
  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  class Regex;

  std::string literal_;
  std::shared_ptr<const Regex> regex_;  // null for a literal
};

// The inside of a character class: what `tokenizers` takes for a word where it does not use Oniguruma.
inline constexpr std::string_view kWordCharacters = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control})";

}  // namespace quire::text
