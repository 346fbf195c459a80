#pragma once

#include <cstddef>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "cuda/attention/plan.h"
#include "cuda/common/device.cuh"

// What every attention kernel knows of its work: the formats, and where things lie.
namespace quire::cuda {

// An FP8 cache widens to float16 whatever the model's type, since the hardware has no way to bfloat16. The queries then
// go to float16 too.
template <int kSize, DType kCacheType>
struct Format {
  static constexpr int kHeadSize = kSize;  // padded
  static constexpr DType kCache = kCacheType;
  static constexpr bool kFp8 = is_fp8(kCacheType);
  static constexpr DType kMath = kFp8 ? DType::f16 : kCacheType;
  static_assert(sizeof(Partial<kSize>) == (kSize + 4) * sizeof(float));
};

// Calls `launch` with the Format of `layer`.
template <class Launch>
void with_format(const AttentionDesc& layer, Launch launch) {
  const auto by_type = [&]<int kSize, DType... kTypes>() {
    const auto offer = [&]<DType kType>() {
      if constexpr (is_compiled(kSize, kType)) {
        if (layer.cache_dtype == kType) launch(Format<kSize, kType>());
      }
    };
    (offer.template operator()<kTypes>(), ...);
  };
  const auto by_size = [&]<int kSize>() {
    by_type.template operator()<kSize, DType::f16, DType::bf16, DType::e4m3, DType::e5m2>();
  };
  switch (padded_size(layer.head_size)) {
    case 64: return by_size.template operator()<64>();
    case 128: return by_size.template operator()<128>();
    default: return by_size.template operator()<256>();
  }
}

// Eight queries as F::kMath, saturating. FP8 ones are in `bits.x` and `bits.y`.
template <class F>
__device__ uint4 convert_queries(uint4 bits, DType type) {
  if (type == DType::e4m3) {
    bits = widen_fp8<DType::e4m3>(uint2{bits.x, bits.y});
    return F::kMath == DType::f16 ? bits : pack(unpack(bits, DType::f16), F::kMath);
  }
  if (!F::kFp8 || type == DType::f16) return bits;
  return {narrow_bf16_pair(bits.x), narrow_bf16_pair(bits.y), narrow_bf16_pair(bits.z), narrow_bf16_pair(bits.w)};
}

// Neighbouring channels of a row's result.
template <int kWidth>
struct Channels {
  int first;
  float values[kWidth];
};

// An item, for one KV head.
struct Task {
  __device__ static int prefill_count(const AttendParams& params) {
    return params.plan.counts->prefill * params.plan.kv_heads;
  }

  __device__ static Task prefill(const AttendParams& params, int number) {
    const int heads = params.plan.counts->heads_together;
    const int section = params.plan.counts->prefill * heads;
    return {params, number / section * heads + number % heads, params.plan.prefill[number % section / heads]};
  }

  // Of a row of the item.
  __device__ int position(int row) const { return item.cached + (item.first_row + row) / params.plan.group; }
  __device__ int head(int row) const {
    return kv_head * params.plan.group + (item.first_row + row) % params.plan.group;
  }

  // Where a row starts among the queries' or the outputs' elements.
  __device__ int64_t offset(int row) const {
    return (int64_t{item.first_token + position(row) - item.cached} * params.heads + head(row)) * params.head_size;
  }

  // The block of the key at `position`. Past the sequence's end, its last one.
  __device__ int block(int position) const {
    const int32_t* table = params.block_tables + int64_t{item.table_row} * params.max_blocks;
    return __ldg(table + (min(position, item.length - 1) >> params.pages.block_shift));
  }
  __device__ const std::byte* key(int position) const { return params.pages.key(block(position), kv_head, position); }

  // Finishes and writes a row, unless it is past the item's. Its sums have this `top` and `weight`, and are shared
  // among kLanes neighbouring lanes, each of which gives kCount Channels, in order, by `sums(i)`. All lanes must call
  // it together.
  template <int kLanes, int kCount, class Sums>
  __device__ void write_row(int row, float top, float weight, Sums sums) const {
    constexpr int kWidth = sizeof(sums(0).values) / sizeof(float);
    constexpr int kPerGroup = kScaleGroup / kWidth / kLanes;
    if (params.sinks) weight += fast_exp2(__ldg(params.sinks + head(row)) * std::numbers::log2e_v<float> - top);
    const float row_factor = params.out_scale / weight;
    const bool wanted = row < item.rows;
    const int64_t start = offset(row);
#pragma unroll
    for (int first = 0; first < kCount; first += kPerGroup) {
      const int end = first + kPerGroup < kCount ? first + kPerGroup : kCount;
      float factor = row_factor;
      if (params.out_scales) {
        float largest = 0;
#pragma unroll
        for (int i = first; i < end; ++i) {
#pragma unroll
          for (const float value : sums(i).values) largest = fmaxf(largest, fabsf(value));
        }
        const float scale = fmaxf(lane_reduce(largest, Max(), kLanes) * factor, kMinAmax) / kE4m3Max;
        if (wanted && threadIdx.x % kLanes == 0) params.out_scales[(start + sums(first).first) / kScaleGroup] = scale;
        factor /= scale;
      }
      const auto write_as = [&]<DType kType>() {
        auto* to = static_cast<std::byte*>(params.out) + start * size_of(kType);
#pragma unroll
        for (int i = first; i < end; ++i) {
          if (wanted && sums(i).first < params.head_size) write<kType>(to, sums(i), factor);
        }
      };
      if (params.out_type == DType::e4m3) {
        write_as.template operator()<DType::e4m3>();
      } else if (params.out_type == DType::bf16) {
        write_as.template operator()<DType::bf16>();
      } else {
        write_as.template operator()<DType::f16>();
      }
    }
  }

  const AttendParams& params;
  int kv_head;
  Item item;

 private:
  template <DType kType, int kWidth>
  __device__ static void write(std::byte* row, const Channels<kWidth>& channels, float factor) {
    using Pair = std::conditional_t<kType == DType::e4m3, uint16_t, uint32_t>;
    struct alignas(kWidth / 2 * sizeof(Pair)) Packed {
      Pair pairs[kWidth / 2];
    } packed;
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      const float first = channels.values[i] * factor;
      const float second = channels.values[i + 1] * factor;
      packed.pairs[i / 2] = kType == DType::e4m3 ? pack_e4m3(first, second) : pack_pair(first, second, kType);
    }
    *reinterpret_cast<Packed*>(row + ptrdiff_t{channels.first} * size_of(kType)) = packed;
  }
};

}  // namespace quire::cuda
