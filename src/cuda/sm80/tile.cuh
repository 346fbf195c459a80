#pragma once

#include <cstdint>

#include "cuda/attention/softmax.cuh"
#include "cuda/sm80/ptx.cuh"

// What this tier's prefill and decode kernels share: one warp's products with keys and values in shared memory.
namespace quire::cuda::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kRunKeys = 16;  // a run: keys that always lie in one page

// An FP8 cache stays FP8 in shared memory and is widened in registers.
template <class F>
struct Variant : F {
  using F::kFp8, F::kHeadSize;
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

// Runs a block for each KV head of each item.
template <auto kKernel, int kSharedBytes>
void run_items(const AttendParams& params, int items, cudaStream_t stream) {
  static_assert(kSharedBytes <= 99 * 1024, "what a block may have on the smallest GPUs of this tier");
  allow_shared_bytes<kKernel, kSharedBytes>();
  run("launching attention", kKernel, {dim3(items * params.kv_heads), kThreads, kSharedBytes}, stream, params);
}

// The left operands of Q K^T for 16 rows. Rows past the item's are zero.
template <class V>
__device__ void load_queries(const Task& task, int first_row, uint4 (&queries)[V::kSteps]) {
  const int row = first_row + threadIdx.x % kWarp / 4;
  const int64_t offsets[2] = {task.offset(row), task.offset(row + 8)};
  const auto read = [&](int step, int half, int pair) -> uint32_t {
    if (row + 8 * half >= task.item.rows) return 0;
    return __ldg(static_cast<const uint32_t*>(task.params.q) + (offsets[half] + V::channel(step, pair)) / 2);
  };
#pragma unroll
  for (int step = 0; step < V::kSteps; ++step) {
    queries[step] = {read(step, 0, 0), read(step, 1, 0), read(step, 0, 1), read(step, 1, 1)};
  }
  if (V::kFp8 && task.params.q_type == DType::bf16) {
#pragma unroll
    for (uint4& q : queries) q = bf16_to_f16(q);
  }
}

// A warp starts copying the run from key `first` to shared memory. Keys past the item's become zeros: their slots may
// hold NaN, which a weight of zero would not remove.
template <class V>
__device__ void fetch_run(const Task& task, int first, uint32_t to) {
  constexpr int kPieces = V::kTokenBytes / 16;
  const int lane = threadIdx.x % kWarp;
  const std::byte* keys = task.key(first) + ptrdiff_t{lane} * 16;
  const std::byte* values = keys + task.params.pages.values_offset;
  to += lane / kPieces * V::kPitch + lane % kPieces * 16;
#pragma unroll
  for (int key = 0; key < kRunKeys; key += kWarp / kPieces) {
    const bool valid = first + key + lane / kPieces < task.item.end_key;
    copy_async(to + key * V::kPitch, keys + key * V::kTokenBytes, valid);
    copy_async(to + (kRunKeys + key) * V::kPitch, values + key * V::kTokenBytes, valid);
  }
}

// The running result for kTiles tiles of 16 rows.
template <class V, int kTiles>
class Sums {
 public:
  __device__ Sums(const Task& task, int first_row) : softmax(task, first_row) {}

  // Takes in kRuns runs, from key `first`, that lie at `runs` in shared memory. `query(tile, step)` gives what
  // `load_queries` made.
  template <int kRuns, class Query>
  __device__ void add(Query query, uint32_t runs, int first) {
    float scores[kTiles][2 * kRuns][4] = {};
    score<kRuns>(query, runs, scores);
    softmax.weigh(first, scores);
    softmax.rescale(sums_);
    accumulate<kRuns>(scores, runs);
  }

  // `row` is 2 * tile + half.
  __device__ float2 values(int row, int step, int pair) const {
    const auto& sums = sums_[row / 2];
    const int at = 2 * (row % 2);
    if (V::kFp8) return {sums[2 * step][at + pair], sums[2 * step + 1][at + pair]};
    return {sums[2 * step + pair][at], sums[2 * step + pair][at + 1]};
  }

  Softmax<kTiles> softmax;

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
  __device__ void accumulate(const float (&weights)[kTiles][2 * kRuns][4], uint32_t runs) {
    const int lane = threadIdx.x % kWarp;
    const uint32_t values = runs + (kRunKeys + lane % 16) * V::kPitch + lane / 16 * 16;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint4 p[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        p[tile] = pack_weights(weights[tile][2 * run], weights[tile][2 * run + 1], V::kMath);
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

  float sums_[kTiles][2 * V::kSteps][4] = {};
};

}  // namespace quire::cuda::sm80
