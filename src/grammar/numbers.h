#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "grammar/rules.h"

namespace quire::grammar {

// digits × 10^exponent. Bounds and steps are decimal, so that 0.07 is a multiple of 0.01.
struct Decimal {
  static Decimal parse(std::string_view json_number);
  bool is_multiple_of(const Decimal& step) const;

  __int128 digits = 0;
  int exponent = 0;
};

struct NumberRange {
  struct Bound {
    Decimal value;
    bool exclusive = false;
  };

  bool integer = false;
  std::vector<Bound> lower, upper;
  std::vector<Decimal> steps;
};

// Adds a rule for the JSON numbers in the range. It bounds their digits, so that a number always ends.
int add_numbers(Rules& rules, const NumberRange& range);

}  // namespace quire::grammar
