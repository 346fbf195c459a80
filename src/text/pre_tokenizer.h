#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/function_ref.h"
#include "text/pattern.h"

namespace quire::text {

// Cuts a text into words, which no token crosses. Each step works on the pieces that the one before it gives.
struct PreTokenizer {
  struct Split {
    enum class Behavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };
    Pattern delimiter;
    Behavior behavior;
    bool invert = false;  // the delimiters are what does not match
  };
  struct ReplaceSpaces {
    std::string replacement;
  };
  struct EnsurePrefix {
    std::string prefix;
    bool only_at_start = false;
  };
  struct SpellBytes {};  // in the byte alphabet

  // `at_start` says that the text begins the whole input. No word is empty.
  void for_each_word(std::string_view text, bool at_start, FunctionRef<void(std::string_view)> visit) const;

  std::vector<std::variant<Split, ReplaceSpaces, EnsurePrefix, SpellBytes>> steps;
};

}  // namespace quire::text
