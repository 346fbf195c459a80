#pragma once

#include <span>
#include <vector>

#include "step/request.h"

namespace quire {

// Follows one output for a RepetitionLimit, at one comparison a token for each pattern size.
class RepetitionWatch {
 public:
  RepetitionWatch(const RepetitionLimit& limit, int max_outputs);

  // Whether the output now ends in the pattern. Call it each time the output has grown by one token.
  bool repeats(std::span<const Token> output);

 private:
  int min_size_;
  int max_size_;
  int count_;
  std::vector<int> runs_;  // for each size from the least: how many of the last tokens equal the one so far back
};

}  // namespace quire
