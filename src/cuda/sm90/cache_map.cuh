#pragma once

#include <cstdint>

#include "cuda/attention/task.cuh"
#include "cuda/sm90/tensor_map.h"

// The cache as the copy engine sees it: one tall matrix with a row for each key or value.
namespace quire::cuda::sm90 {

inline CUtensorMap map_cache(const Pages& pages, int box_rows) {
  // A pass of padding alone may come without a cache.
  return pages.base ? map_matrix(pages.base, INT32_MAX, pages.token_bytes, box_rows) : CUtensorMap{};
}

// The row of the key at `position`. Its value's lies a block's tokens further on.
__device__ inline int key_row(const Task& task, int position) {
  const int block_tokens = 1 << task.params.pages.block_shift;
  const int slab = task.block(position) * task.params.plan.kv_heads + task.kv_head;
  return 2 * slab * block_tokens + (position & (block_tokens - 1));
}

}  // namespace quire::cuda::sm90
