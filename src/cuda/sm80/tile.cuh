#pragma once

#include <cstdint>

#include "cuda/attention/softmax.cuh"
#include "cuda/sm80/ptx.cuh"

// What this tier's prefill kernel and every tier's decode kernel share: one warp's products with keys and values in
// shared memory.
namespace quire::cuda::sm80 {

// An FP8 cache stays FP8 in shared memory and is widened in registers. A run lies there as its keys, then its
// values. So that eight rows use all banks, they are either padded, or swizzled in panels as the copy engine leaves
// them.
template <class F, bool kSwizzled = false>
struct Variant : F {
  using F::kFp8, F::kHeadSize;
  static constexpr int kSteps = kHeadSize / 16;
  static constexpr int kTokenBytes = kHeadSize * (kFp8 ? 1 : 2);
  static constexpr int kPitch = kSwizzled ? 128 : kTokenBytes + 16;
  static constexpr int kPanels = kSwizzled ? ceil_div(kTokenBytes, 128) : 1;
  static constexpr int kPanelBytes = kRunKeys * kPitch;
  static constexpr int kValuesOffset = kPanels * kPanelBytes;
  static constexpr int kRunBytes = 2 * kValuesOffset;

  // Where a row's first or second 16 bytes lie; and from such an address, those that are 32 * `pairs` bytes further on.
  static __device__ uint32_t place(int row, int piece) {
    return row * kPitch + (kSwizzled ? piece ^ row % 8 : piece) * 16;
  }
  static __device__ uint32_t advance(uint32_t address, int pairs) {
    return kSwizzled ? (address ^ pairs % 4 * 32) + pairs / 4 * kPanelBytes : address + pairs * 32;
  }

  // The first channel of a lane's pair. `ldmatrix` hands a lane four neighbouring FP8 channels; a dot product may take
  // its channels in any order, so queries and outputs follow suit.
  static __device__ int channel(int step, int pair) {
    const int t = threadIdx.x % 4;
    return 16 * step + (kFp8 ? 4 * t + 2 * pair : 2 * t + 8 * pair);
  }
};

// Runs a block for each KV head of each item.
template <auto kKernel, int kThreads, int kSharedBytes>
void run_items(const AttendParams& params, int items, cudaStream_t stream) {
  static_assert(kSharedBytes <= 99 * 1024, "what a block may have on the smallest GPUs of this tier");
  allow_shared_bytes<kKernel, kSharedBytes>();
  run("launching attention", kKernel, {dim3(items * params.plan.kv_heads), kThreads, kSharedBytes}, stream, params);
}

// The left operands of Q K^T for 16 rows. Rows past the item's repeat its last; padding channels are zero.
template <class V, class AnyTask>
__device__ void load_queries(const AnyTask& task, int first_row, uint4 (&queries)[V::kSteps]) {
  const int row = first_row + threadIdx.x % kWarp / 4;
  const auto read_all = [&]<class Pair>(const Pair* pairs) {
    const auto start = [&](int own) {
      return pairs + (task.offset(min(own, task.item.rows - 1)) + V::channel(0, 0)) / 2;
    };
    const Pair* const rows[2] = {start(row), start(row + 8)};
#pragma unroll
    for (int step = 0; step < V::kSteps; ++step) {
      const auto read = [&](int half, int pair) -> uint32_t {
        const bool padding = V::kHeadSize == 128 && step > 4 && 16 * step >= task.params.head_size;
        return padding ? 0 : rows[half][8 * step + (V::kFp8 ? 1 : 4) * pair];
      };
      queries[step] = {read(0, 0), read(1, 0), read(0, 1), read(1, 1)};
    }
  };
  if (task.params.q_type == DType::e4m3) {
    read_all(static_cast<const uint16_t*>(task.params.q));
#pragma unroll
    for (uint4& q : queries) q = convert_queries<V>({q.x | q.y << 16, q.z | q.w << 16}, DType::e4m3);
  } else {
    read_all(static_cast<const uint32_t*>(task.params.q));
    if (V::kFp8 && task.params.q_type == DType::bf16) {
#pragma unroll
      for (uint4& q : queries) q = convert_queries<V>(q, DType::bf16);
    }
  }
}

// A warp starts copying the run from key `first` to shared memory. Keys past the item's become zeros: their slots may
// hold NaN, which a weight of zero would not remove. So do padding channels.
template <class V>
__device__ void fetch_run(const Task& task, int first, uint32_t to) {
  constexpr int kPieces = V::kTokenBytes / 16;
  const int lane = threadIdx.x % kWarp;
  const Pages& pages = task.params.pages;
  to += lane / kPieces * V::kPitch + lane % kPieces * 16;
  const auto copy = [&](int token_bytes) {
    const bool padding = lane % kPieces * 16 >= token_bytes;
    const std::byte* keys = task.key(first) + (padding ? 0 : lane / kPieces * token_bytes + lane % kPieces * 16);
    const std::byte* values = keys + pages.values_offset;
    const int count = padding ? 0 : task.item.end_key - first - lane / kPieces;
#pragma unroll
    for (int key = 0; key < kRunKeys; key += kWarp / kPieces) {
      copy_async(to + key * V::kPitch, keys + ptrdiff_t{key} * token_bytes, key < count);
      copy_async(to + (kRunKeys + key) * V::kPitch, values + ptrdiff_t{key} * token_bytes, key < count);
    }
  };
  // Only heads of 128 are ever padded. The others' addresses are constants.
  V::kHeadSize == 128 && pages.token_bytes != V::kTokenBytes ? copy(pages.token_bytes) : copy(V::kTokenBytes);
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

  // The i-th of this lane's 2 * kSteps pairs. `row` is 2 * tile + half.
  __device__ Channels<2> pair(int row, int i) const {
    const auto& sums = sums_[row / 2];
    const int at = 2 * (row % 2);
    const int first = V::channel(i / 2, i % 2);
    if (V::kFp8) return {first, {sums[i & ~1][at + i % 2], sums[i | 1][at + i % 2]}};
    return {first, {sums[i][at], sums[i][at + 1]}};
  }

  Softmax<kTiles, V::kMath> softmax;

 private:
  template <int kRuns, class Query>
  __device__ void score(Query query, uint32_t runs, float (&scores)[kTiles][2 * kRuns][4]) const {
    constexpr int kStepsPerLoad = V::kFp8 ? 2 : 1;
    const int lane = threadIdx.x % kWarp;
    const uint32_t keys = runs + V::place(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int load = 0; load < V::kSteps / kStepsPerLoad; ++load) {
      uint4 q[kTiles][kStepsPerLoad];
#pragma unroll
      for (int i = 0; i < kTiles * kStepsPerLoad; ++i) {
        q[i / kStepsPerLoad][i % kStepsPerLoad] = query(i / kStepsPerLoad, load * kStepsPerLoad + i % kStepsPerLoad);
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const uint4 k = load_matrices<false>(V::advance(keys, load) + run * V::kRunBytes);
        const auto multiply = [&](int step, int eight_keys, uint2 operand) {
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            mma<V::kMath>(scores[tile][2 * run + eight_keys], q[tile][step], operand);
          }
        };
        if constexpr (V::kFp8) {
          multiply(0, 0, widen_fp8<V::kCache>(k.x));
          multiply(0, 1, widen_fp8<V::kCache>(k.z));
          multiply(1, 0, widen_fp8<V::kCache>(k.y));
          multiply(1, 1, widen_fp8<V::kCache>(k.w));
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
    const uint32_t values = runs + V::kValuesOffset + V::place(lane % 16, lane / 16);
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
        const uint2 first = widen_fp8<V::kCache>(__byte_perm(first_keys, 0, 0x3120));
        const uint2 last = widen_fp8<V::kCache>(__byte_perm(last_keys, 0, 0x3120));
        multiply(2 * step, {first.x, last.x});
        multiply(2 * step + 1, {first.y, last.y});
      };
#pragma unroll
      for (int load = 0; load < V::kTokenBytes / 32; ++load) {
        const uint4 v = load_matrices<true>(V::advance(values, load) + run * V::kRunBytes);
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
