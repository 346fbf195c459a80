#pragma once

#include "cpu/simd/vector.h"

// Finding things in the paged cache.
namespace quire::cpu::QUIRE_ISA {

// The bytes that a panel's line has for each column.
HWY_INLINE int64_t column_bytes(DType type) { return type == DType::f32 || type == DType::bf16 ? 4 : 2; }

// Where one KV head of one slot lies.
struct Slot {
  std::byte* key;      // its column in the first line of its panel
  int64_t key_stride;  // bytes from line to line
  Array value;
};

HWY_INLINE Slot find_slot(const AttentionDesc& layer, Array pages, int64_t block, int64_t offset, int head) {
  const int64_t size = layer.head_size;
  const int64_t part = layer.block_tokens * size;
  const Array keys = pages.from((block * layer.kv_heads + head) * 2 * part);
  const int64_t column = offset % kPanel;
  const int64_t bytes = column_bytes(layer.cache_dtype);
  return {keys.from((offset - column) * size).data() + column * bytes, lesser(layer.block_tokens, kPanel) * bytes,
          keys.from(part + offset * size)};
}

template <int64_t kBytes>
HWY_INLINE void store_key(const Slot& slot, const std::byte* key, int64_t bytes) {
  for (int64_t line = 0; line < bytes / kBytes; ++line) {
    std::memcpy(slot.key + line * slot.key_stride, key + line * kBytes, kBytes);
  }
}

// Only FP8 is stored with a scale.
HWY_INLINE float scale_for(DType type, float scale) { return type == DType::e4m3 || type == DType::e5m2 ? scale : 1; }

}  // namespace quire::cpu::QUIRE_ISA
