#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "backend/batch.h"
#include "base/math.h"

namespace quire::cuda {

// How the GPU lays out one layer's cache.
//
//   page:  slab of KV head 0 | slab of KV head 1 | ...
//   slab:  keys [block_tokens][head_size] | values [block_tokens][head_size]
//
// All that a thread block reads of a page is one contiguous slab, so a bulk copy can fetch it.
struct Pages {
  Pages(const AttentionDesc& layer, void* memory)
      : base(static_cast<std::byte*>(memory)),
        block_shift(std::countr_zero(static_cast<unsigned>(layer.block_tokens))),
        token_bytes(layer.head_size * size_of(layer.cache_dtype)),
        values_offset(layer.block_tokens * token_bytes),
        slab_bytes(2 * values_offset),
        page_bytes(int64_t{layer.kv_heads} * slab_bytes) {}

  // The key at `position` of the sequence or cache; its value lies `values_offset` further on.
  QUIRE_HOST_DEVICE std::byte* key(int64_t block, int kv_head, int position) const {
    const int within = kv_head * slab_bytes + (position & ((1 << block_shift) - 1)) * token_bytes;
    return base + block * page_bytes + within;
  }

  std::byte* base;
  int block_shift;  // a block holds 2^block_shift tokens
  int token_bytes;
  int values_offset;
  int slab_bytes;
  int64_t page_bytes;
};

}  // namespace quire::cuda
