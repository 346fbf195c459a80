#pragma once

#include <cstdint>

#include "cuda/common/device.cuh"
#include "cuda/sm80/plan.h"
#include "cuda/sm80/ptx.cuh"

// What the prefill and decode kernels share: one warp's online softmax over keys in shared memory.
//
// Lane 4g + t holds rows g and g + 8 of each 16-row tile (its two `half`s), and of each 16 channels two pairs.
namespace quire::cuda::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kRunKeys = 16;        // a run: keys that always lie in one page
inline constexpr float kNoScore = -1e30F;  // finite, so that a row that has seen no key makes no NaN

// An FP8 cache stays FP8 in shared memory and is widened in registers. It widens to float16 whatever the model's type,
// since the hardware has no way to bfloat16; the queries then go to float16 too.
template <int kSize, DType kCacheType>
struct Variant {
  static constexpr int kHeadSize = kSize;
  static constexpr bool kFp8 = kCacheType == DType::e4m3;
  static constexpr DType kMath = kFp8 ? DType::f16 : kCacheType;
  static constexpr int kSteps = kHeadSize / 16;
  static constexpr int kTokenBytes = kHeadSize * (kFp8 ? 1 : 2);
  static constexpr int kPitch = kTokenBytes + 16;          // an odd number of 16 bytes, so eight rows use all banks
  static constexpr int kRunBytes = 2 * kRunKeys * kPitch;  // the keys, then the values

  // The first channel of a lane's pair. `ldmatrix` hands a lane four neighbouring FP8 channels; a dot product may take
  // its channels in any order, so queries and outputs follow suit.
  static __device__ int channel(int step, int pair) {
    const int t = threadIdx.x % 4;
    return 16 * step + (kFp8 ? 4 * t + 2 * pair : 2 * t + 8 * pair);
  }
};

// Calls `launch` with the Variant that serves `layer`.
template <class Launch>
void with_variant(const AttentionDesc& layer, Launch launch) {
  const auto by_size = [&]<DType kType>() {
    layer.head_size == 64 ? launch(Variant<64, kType>()) : launch(Variant<128, kType>());
  };
  switch (layer.cache_dtype) {
    case DType::e4m3: return by_size.template operator()<DType::e4m3>();
    case DType::f16: return by_size.template operator()<DType::f16>();
    default: return by_size.template operator()<DType::bf16>();
  }
}

// Runs a block for each KV head of each item.
template <auto kKernel, int kSharedBytes>
void run_items(const AttendParams& params, int items, cudaStream_t stream) {
  static_assert(kSharedBytes <= 99 * 1024, "what a block may have on the smallest GPUs of this tier");
  static const cudaError_t status = cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel),
                                                         cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  check(status, "reserving shared memory for attention");
  run("launching attention", kKernel, {dim3(items * params.kv_heads), kThreads, kSharedBytes}, stream, params);
}

// A thread block's item and KV head.
template <class V>
struct Task {
  __device__ Task(const AttendParams& params, const Item* list)
      : params(params), index(blockIdx.x / params.kv_heads), kv_head(blockIdx.x % params.kv_heads), item(list[index]) {}

  // The last key that a row of the item sees.
  __device__ int last_key(int row) const {
    return min(item.cached + (item.first_row + row) / params.plan.group, item.end_key - 1);
  }

  // Where a row starts among the queries' or the outputs' elements.
  __device__ int64_t offset(int row) const {
    const int packed = item.first_row + row;
    const int group = params.plan.group;
    const int head = kv_head * group + packed % group;
    return (int64_t{item.first_token + packed / group} * params.heads + head) * V::kHeadSize;
  }

  // The left operands of Q K^T for 16 rows. Rows past the item's are zero.
  __device__ void load_queries(int first_row, uint4 (&queries)[V::kSteps]) const {
    const int row = first_row + threadIdx.x % kWarp / 4;
    const int64_t offsets[2] = {offset(row), offset(row + 8)};
    const auto read = [&](int step, int half, int pair) -> uint32_t {
      if (row + 8 * half >= item.rows) return 0;
      return __ldg(static_cast<const uint32_t*>(params.q) + (offsets[half] + V::channel(step, pair)) / 2);
    };
#pragma unroll
    for (int step = 0; step < V::kSteps; ++step) {
      queries[step] = {read(step, 0, 0), read(step, 1, 0), read(step, 0, 1), read(step, 1, 1)};
    }
    if (V::kFp8 && params.q_type == DType::bf16) {
      const auto convert = [](uint32_t word) {
        const auto fit = [](float x) { return fabsf(x) > 65504 ? copysignf(65504, x) : x; };
        const float2 pair = unpack_pair(word, DType::bf16);
        return pack_pair(fit(pair.x), fit(pair.y), DType::f16);
      };
#pragma unroll
      for (uint4& q : queries) q = {convert(q.x), convert(q.y), convert(q.z), convert(q.w)};
    }
  }

  // A warp starts copying the run from key `first` to shared memory. Keys past the item's become zeros: their slots
  // may hold NaN, which a weight of zero would not remove.
  __device__ void fetch_run(int first, uint32_t to) const {
    constexpr int kPieces = V::kTokenBytes / 16;
    const int64_t table = int64_t{item.table_row} * params.max_blocks;
    const int block = __ldg(params.block_tables + table + (min(first, item.end_key - 1) >> params.pages.block_shift));
    const int lane = threadIdx.x % kWarp;
    const std::byte* from = params.pages.key(block, kv_head, first) + ptrdiff_t{lane} * 16;
    to += lane / kPieces * V::kPitch + lane % kPieces * 16;
#pragma unroll
    for (int key = 0; key < kRunKeys; key += kWarp / kPieces) {
      const bool valid = first + key + lane / kPieces < item.end_key;
      copy_async(to + key * V::kPitch, from + key * V::kTokenBytes, valid);
      copy_async(to + (kRunKeys + key) * V::kPitch, from + params.pages.values_offset + key * V::kTokenBytes, valid);
    }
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

// The running result for kTiles tiles of 16 rows.
template <class V, int kTiles>
class Softmax {
 public:
  __device__ Softmax(const Task<V>& task, int first_row) : scale_(task.params.score_scale) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      top_[i] = kNoScore;
      last_key_[i] = task.last_key(first_row + 8 * i + threadIdx.x % kWarp / 4);
    }
    seen_by_all_ = task.last_key(first_row) + 1;
  }

  // Takes in kRuns runs, from key `first`, that lie at `runs` in shared memory. `query(tile, step)` gives what
  // Task::load_queries made.
  template <int kRuns, class Query>
  __device__ void add(Query query, uint32_t runs, int first) {
    float scores[kTiles][2 * kRuns][4] = {};
    score<kRuns>(query, runs, scores);
    if (first + kRuns * kRunKeys > seen_by_all_) mask<kRuns>(first, scores);
    exponentiate<kRuns>(scores);
    accumulate<kRuns>(scores, runs);
  }

  // These take a row as 2 * tile + half. All lanes must call `weight` together.
  __device__ float top(int row) const { return top_[row]; }
  __device__ float weight(int row) const { return lane_reduce(weight_[row], Sum(), 4); }
  __device__ float2 values(int row, int step, int pair) const {
    const auto& sums = sums_[row / 2];
    const int at = 2 * (row % 2);
    if (V::kFp8) return {sums[2 * step][at + pair], sums[2 * step + 1][at + pair]};
    return {sums[2 * step + pair][at], sums[2 * step + pair][at + 1]};
  }

 private:
  template <int kRuns, class Query>
  __device__ void score(Query query, uint32_t runs, float (&scores)[kTiles][2 * kRuns][4]) const {
    constexpr int kStepsPerLoad = V::kFp8 ? 2 : 1;
    const int lane = threadIdx.x % kWarp;
    const uint32_t keys = runs + (lane % 8 + lane / 16 * 8) * V::kPitch + lane / 8 % 2 * 16;
#pragma unroll
    for (int load = 0; load < V::kSteps / kStepsPerLoad; ++load) {
      uint4 q[kTiles][kStepsPerLoad];
#pragma unroll
      for (int i = 0; i < kTiles * kStepsPerLoad; ++i) {
        q[i / kStepsPerLoad][i % kStepsPerLoad] = query(i / kStepsPerLoad, load * kStepsPerLoad + i % kStepsPerLoad);
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const uint4 k = load_matrices<false>(keys + run * V::kRunBytes + load * 32);
        const auto multiply = [&](int step, int eight_keys, uint2 operand) {
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            mma<V::kMath>(scores[tile][2 * run + eight_keys], q[tile][step], operand);
          }
        };
        if constexpr (V::kFp8) {
          multiply(0, 0, widen_e4m3(k.x));
          multiply(0, 1, widen_e4m3(k.z));
          multiply(1, 0, widen_e4m3(k.y));
          multiply(1, 1, widen_e4m3(k.w));
        } else {
          multiply(0, 0, {k.x, k.y});
          multiply(0, 1, {k.z, k.w});
        }
      }
    }
  }

  template <int kRuns>
  __device__ void mask(int first, float (&scores)[kTiles][2 * kRuns][4]) const {
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      const int last = last_key_[row] - first - 2 * static_cast<int>(threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i) {
        if (i / 2 * 8 + i % 2 > last) scores[row / 2][i / 2][row % 2 * 2 + i % 2] = -INFINITY;
      }
    }
  }

  // Turns scores into weights, and rescales what was summed under a lower top.
  template <int kRuns>
  __device__ void exponentiate(float (&scores)[kTiles][2 * kRuns][4]) {
    constexpr float kLift = 8;  // weights go up to 2^8, not 1, so that small ones survive float16
    float decay[2 * kTiles];
    bool moved = false;
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      const auto at = [&](int i) -> float& { return scores[row / 2][i / 2][row % 2 * 2 + i % 2]; };
      float largest = at(0);
#pragma unroll
      for (int i = 1; i < 4 * kRuns; ++i) largest = fmaxf(largest, at(i));
      const float top = fmaxf(top_[row], lane_reduce(largest, Max(), 4) * scale_ - kLift);
      moved |= top != top_[row];
      decay[row] = fast_exp2(top_[row] - top);
      top_[row] = top;
      weight_[row] *= decay[row];
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i) weight_[row] += at(i) = fast_exp2(at(i) * scale_ - top);
    }
    if (!__any_sync(kAllLanes, moved)) return;
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
#pragma unroll
      for (auto& sum : sums_[i / 4]) sum[i % 4] *= decay[i / 2];
    }
  }

  template <int kRuns>
  __device__ void accumulate(const float (&weights)[kTiles][2 * kRuns][4], uint32_t runs) {
    const int lane = threadIdx.x % kWarp;
    const uint32_t values = runs + (kRunKeys + lane % 16) * V::kPitch + lane / 16 * 16;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint4 p[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto& low = weights[tile][2 * run];
        const auto& high = weights[tile][2 * run + 1];
        p[tile] = {pack_pair(low[0], low[1], V::kMath), pack_pair(low[2], low[3], V::kMath),
                   pack_pair(high[0], high[1], V::kMath), pack_pair(high[2], high[3], V::kMath)};
      }
      const auto multiply = [&](int eight_channels, uint2 operand) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) mma<V::kMath>(sums_[tile][eight_channels], p[tile], operand);
      };
      // The transposing load moves FP8 channels two at a time, so the even and the odd ones form an operand each.
      const auto multiply_fp8 = [&](int step, uint32_t first_keys, uint32_t last_keys) {
        const uint2 first = widen_e4m3(__byte_perm(first_keys, 0, 0x3120));
        const uint2 last = widen_e4m3(__byte_perm(last_keys, 0, 0x3120));
        multiply(2 * step, {first.x, last.x});
        multiply(2 * step + 1, {first.y, last.y});
      };
#pragma unroll
      for (int load = 0; load < V::kTokenBytes / 32; ++load) {
        const uint4 v = load_matrices<true>(values + run * V::kRunBytes + load * 32);
        if constexpr (V::kFp8) {
          multiply_fp8(2 * load, v.x, v.y);
          multiply_fp8(2 * load + 1, v.z, v.w);
        } else {
          multiply(2 * load, {v.x, v.y});
          multiply(2 * load + 1, {v.z, v.w});
        }
      }
    }
  }

  float scale_;
  int seen_by_all_;  // keys below this need no mask
  int last_key_[2 * kTiles];
  float top_[2 * kTiles];
  float weight_[2 * kTiles] = {};  // this lane's share
  float sums_[kTiles][2 * V::kSteps][4] = {};
};

}  // namespace quire::cuda::sm80
