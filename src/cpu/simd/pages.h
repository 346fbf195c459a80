#pragma once

#include "cpu/simd/vector.h"

// Finding things in the paged cache.
namespace quire::cpu::QUIRE_ISA {

// Where one KV head of one slot lies.
struct Slot {
  Array key;  // with a stride of kKeyGroup
  Array value;
};

HWY_INLINE Slot find_slot(const AttentionDesc& layer, Array pages, int64_t block, int64_t offset, int head) {
  const int64_t size = layer.head_size;
  const int64_t part = layer.block_tokens * size;
  const Array keys = pages.from((block * layer.kv_heads + head) * 2 * part);
  const int64_t lane = offset % kKeyGroup;
  return {keys.from((offset - lane) * size + lane), keys.from(part + offset * size)};
}

// Only FP8 is stored with a scale.
HWY_INLINE float scale_for(DType type, float scale) { return type == DType::e4m3 || type == DType::e5m2 ? scale : 1; }

}  // namespace quire::cpu::QUIRE_ISA
