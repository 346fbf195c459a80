#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/pattern.h"
#include "text/unicode.h"

namespace quire::text {

// Rewrites a text before it is split into words.
struct Normalizer {
  struct LowerCase {};
  struct Prepend {
    std::string prefix;
  };
  struct Replace {
    Pattern pattern;
    std::string content;
  };
  struct Strip {
    bool left, right;
  };

  struct Result {
    std::string text;
    bool keeps_start = true;  // whether its first character still stands for the input's first
  };

  Result apply(std::string_view text) const;

  std::vector<std::variant<NormalForm, LowerCase, Prepend, Replace, Strip>> steps;
};

}  // namespace quire::text
