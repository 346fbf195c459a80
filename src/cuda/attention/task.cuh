#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/attention/plan.h"
#include "cuda/common/device.cuh"

// What every attention kernel knows of its work: the formats, and where things lie.
namespace quire::cuda {

// An FP8 cache widens to float16 whatever the model's type, since the hardware has no way to bfloat16. The queries then
// go to float16 too.
template <int kSize, DType kCacheType>
struct Format {
  static constexpr int kHeadSize = kSize;
  static constexpr bool kFp8 = kCacheType == DType::e4m3;
  static constexpr DType kMath = kFp8 ? DType::f16 : kCacheType;
};

// Calls `launch` with the Format of `layer`.
template <class Launch>
void with_format(const AttentionDesc& layer, Launch launch) {
  const auto by_size = [&]<DType kType>() {
    layer.head_size == 64 ? launch(Format<64, kType>()) : launch(Format<128, kType>());
  };
  switch (layer.cache_dtype) {
    case DType::e4m3: return by_size.template operator()<DType::e4m3>();
    case DType::f16: return by_size.template operator()<DType::f16>();
    default: return by_size.template operator()<DType::bf16>();
  }
}

// Eight numbers, saturating.
__device__ inline uint4 bf16_to_f16(uint4 bits) {
  Vec v = unpack(bits, DType::bf16);
  for (float& x : v.values) x = fabsf(x) > 65504 ? copysignf(65504, x) : x;
  return pack(v, DType::f16);
}

// An item, for one KV head.
struct Task {
  // `number` counts through the KV heads of each item of `list`.
  __device__ Task(const AttendParams& params, const Item* list, int number)
      : params(params), index(number / params.kv_heads), kv_head(number % params.kv_heads), item(list[index]) {}

  // The last key that a row of the item sees.
  __device__ int last_key(int row) const {
    return min(item.cached + (item.first_row + row) / params.plan.group, item.end_key - 1);
  }

  // Where a row starts among the queries' or the outputs' elements.
  __device__ int64_t offset(int row) const {
    const int packed = item.first_row + row;
    const int group = params.plan.group;
    const int head = kv_head * group + packed % group;
    return (int64_t{item.first_token + packed / group} * params.heads + head) * params.head_size;
  }

  // The key at `position`. Past the sequence's end, some slot of its last page.
  __device__ const std::byte* key(int position) const {
    const int32_t* table = params.block_tables + int64_t{item.table_row} * params.max_blocks;
    return params.pages.key(__ldg(table + (min(position, item.length - 1) >> params.pages.block_shift)), kv_head,
                            position);
  }

  // Two neighbouring channels of the result, already scaled.
  __device__ void write_pair(int64_t element, float first, float second) const {
    if (params.out_type == DType::e4m3) {
      static_cast<uint16_t*>(params.out)[element / 2] = pack_e4m3(first, second);
    } else {
      static_cast<uint32_t*>(params.out)[element / 2] = pack_pair(first, second, params.out_type);
    }
  }

  const AttendParams& params;
  int index;
  int kv_head;
  Item item;
};

}  // namespace quire::cuda
