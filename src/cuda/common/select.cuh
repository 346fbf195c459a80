#pragma once

#include <cstdint>

#include "cuda/common/device.cuh"

// Finding a threshold among a row's logits without sorting them. For blocks of kMaxThreads threads.
namespace quire::cuda {

// Keys order as the floats do, with the two zeros equal.
__device__ inline uint32_t to_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

__device__ inline float largest_of(const float* logits, int size) {
  float value = -INFINITY;
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kMaxThreads) value = fmaxf(value, logits[i]);
  return block_reduce(value, Max(), -INFINITY);
}

struct Threshold {
  uint32_t key;
  Count missing;  // how much of the target the larger keys leave to those equal to `key`
};

// The largest key such that the logits at or above it weigh at least `target(total weight)`. Logits under `floor` weigh
// nothing. It is a radix search, most significant digit first; weights are integers, so the order of the atomic
// additions cannot change the result.
template <class Weigh, class Target>
__device__ Threshold find_threshold(const float* logits, int size, uint32_t floor, Weigh weigh, Target target) {
  constexpr int kBins = 2 * kMaxThreads;
  __shared__ uint32_t low[kBins];  // 64-bit sums in two halves, since only 32-bit shared atomics are native
  __shared__ uint32_t high[kBins];
  __shared__ Threshold found;

  Threshold best{0, 0};
  uint32_t decided = 0;  // mask of the key's bits that are known
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = pass == 0 ? 21 : pass == 1 ? 10 : 0;
    const uint32_t digits = pass == 2 ? kBins / 2 - 1 : kBins - 1;
    const int upper = kBins - 1 - 2 * threadIdx.x;  // this thread owns this bin and the one below
    low[upper] = low[upper - 1] = high[upper] = high[upper - 1] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += kMaxThreads) {
      const float logit = logits[i];
      const uint32_t key = to_key(logit);
      if (key < floor || (key & decided) != best.key) continue;
      const uint32_t weight = weigh(logit);
      const uint32_t bin = key >> shift & digits;
      if (weight != 0 && atomicAdd(&low[bin], weight) > ~weight) atomicAdd(&high[bin], 1);
    }
    __syncthreads();

    const Count first = Count{high[upper]} << 32 | low[upper];
    const Count second = Count{high[upper - 1]} << 32 | low[upper - 1];
    const Scan scan = block_scan(first + second);
    if (pass == 0) {
      if (scan.total == 0) return {floor, 0};
      best.missing = min(max(static_cast<Count>(target(scan.total)), Count{1}), scan.total);
    }
    if (scan.before < best.missing && best.missing <= scan.before + first + second) {
      const bool in_first = best.missing <= scan.before + first;
      found = {best.key | static_cast<uint32_t>(in_first ? upper : upper - 1) << shift,
               best.missing - scan.before - (in_first ? 0 : first)};
    }
    __syncthreads();
    best = found;
    decided |= digits << shift;
  }
  return best;
}

// The `count`th largest key, or the smallest at or above `floor` if there are fewer.
__device__ inline Threshold find_nth(const float* logits, int size, uint32_t floor, int count) {
  return find_threshold(logits, size, floor, [](float) { return 1U; }, [=](Count) { return count; });
}

}  // namespace quire::cuda
