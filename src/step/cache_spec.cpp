#include "step/cache_spec.h"

#include <limits>

#include "base/math.h"

namespace quire {
namespace {

int64_t blocks_of_all(std::span<const CacheSpec> groups, int blocks, int step_tokens) {
  int64_t sum = 0;
  for (const CacheSpec& group : groups) sum += group.blocks_in_use(blocks, step_tokens);
  return sum;
}

}  // namespace

int CacheSpec::blocks_in_use(int blocks, int step_tokens) const {
  if (!window) return blocks;
  // At worst the oldest position is the last of its block.
  const int64_t positions = int64_t{*window} - 1 + step_tokens;
  return static_cast<int>(std::min<int64_t>(blocks, 1 + ceil_div(positions - 1, block_tokens)));
}

int64_t context_blocks(std::span<const CacheSpec> groups, int length, int step_tokens) {
  return blocks_of_all(groups, static_cast<int>(ceil_div(int64_t{length}, groups.front().block_tokens)), step_tokens);
}

int64_t context_tokens(std::span<const CacheSpec> groups, int64_t blocks, int step_tokens) {
  int entries = 0;  // of each table; found bit by bit
  for (int bit = std::numeric_limits<int>::digits - 1; bit >= 0; --bit) {
    if (blocks_of_all(groups, entries | 1 << bit, step_tokens) <= blocks) entries |= 1 << bit;
  }
  return int64_t{entries} * groups.front().block_tokens;
}

}  // namespace quire
