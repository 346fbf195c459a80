#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "grammar/rules.h"

namespace quire::grammar {

// The expression for a JSON Schema `format`. Empty for an unknown one, which is only an annotation.
std::string format_pattern(const std::string& format);

// Makes rules for JSON strings, quotes included. Lengths count code points.
class StringRules {
 public:
  explicit StringRules(Rules& rules);

  int of_length(int64_t shortest, int64_t longest);

  // Any string but these.
  int other_than(const std::vector<std::string>& excluded);

 private:
  int rest(int64_t shortest, int64_t longest, int64_t stride);

  Rules& rules_;
  std::string plain_;
  int escape_;    // what follows a backslash
  int any_rest_;  // anything, and the closing quote
  std::map<std::tuple<int64_t, int64_t, int64_t>, int> rests_;
};

}  // namespace quire::grammar
