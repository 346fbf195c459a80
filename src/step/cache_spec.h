#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

// The cache's groups, and what a sequence needs of them. All groups have blocks of one size, from one pool.
namespace quire {

// One group of layers that share a block table.
struct CacheSpec {
  int layers = 0;
  int block_tokens = 0;
  // If given, a token reads only this many positions, its own the last of them. At least 2, so that a prefix hit always
  // rests on a block.
  std::optional<int> window;

  // The first entry of the table that the tokens from `position` on may read. Those before it may hold anything.
  int first_block(int position) const { return window ? std::max(0, position - *window + 1) / block_tokens : 0; }

  // Of a sequence's `blocks`, the most that one step of `step_tokens` reads or writes.
  int blocks_in_use(int blocks, int step_tokens) const;
};

// The blocks, of all groups together, with which one sequence reaches `length` in steps of `step_tokens`.
int64_t context_blocks(std::span<const CacheSpec> groups, int length, int step_tokens);

// The greatest such length for `blocks`. If windows leave it unbounded, it is beyond any int.
int64_t context_tokens(std::span<const CacheSpec> groups, int64_t blocks, int step_tokens);

}  // namespace quire
