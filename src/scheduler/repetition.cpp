#include "scheduler/repetition.h"

#include <algorithm>

namespace quire {

RepetitionWatch::RepetitionWatch(const RepetitionLimit& limit, int max_outputs)
    : min_size_(std::max(1, limit.min_size)),
      max_size_(std::min(limit.max_size, max_outputs / limit.count)),
      count_(limit.count) {}

bool RepetitionWatch::repeats(std::span<const Token> output) {
  const int last = static_cast<int>(output.size()) - 1;
  if (last >= min_size_ && last <= max_size_) runs_.push_back(0);
  bool found = false;
  int size = min_size_;
  for (int& run : runs_) {
    run = output[last - size] == output[last] ? run + 1 : 0;
    found |= run >= size * (count_ - 1);
    ++size;
  }
  return found;
}

}  // namespace quire
