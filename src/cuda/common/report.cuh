#pragma once

#include <cstdint>

#include "backend/ops.h"
#include "cuda/common/select.cuh"

namespace quire::cuda {

// The logprobs of one row of logits. A block of kMaxThreads threads calls each method together.
struct Report {
  // Whether the row holds a NaN or +infinity, or nothing finite.
  __device__ bool broken() const {
    bool bad = false;
    bool finite = false;
    for (int i = threadIdx.x; i < size; i += kMaxThreads) {
      bad |= !(logits[i] < INFINITY);
      finite |= logits[i] > -INFINITY;
    }
    return __syncthreads_or(bad) != 0 || __syncthreads_or(finite) == 0;
  }

  // From here on, values are log-probabilities.
  __device__ void normalize() {
    const float largest = largest_of(logits, size) * factor;
    float sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += kMaxThreads) sum += expf(value(i) - largest);
    offset = largest + logf(block_reduce(sum, Sum(), 0.0F));
  }

  __device__ float kept(int token) const { return to_key(logits[token]) >= floor ? logits[token] : -INFINITY; }
  __device__ float value(int token) const { return kept(token) * factor - offset; }

  __device__ void describe(int token, Sampled& out) const {
    const float chosen = kept(token);
    int larger = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += kMaxThreads) larger += kept(i) > chosen;
    larger = block_reduce(larger, Sum(), 0);
    if (threadIdx.x != 0) return;
    out.rank = larger + 1;
    out.logprob = value(token);
  }

  // Writes the `count` likeliest tokens to `top`.
  __device__ void list(int count, TopLogprob* top) const {
    if (count == 0) return;
    __shared__ int listed;
    if (threadIdx.x == 0) listed = 0;
    uint32_t last = find_nth(logits, size, 0, count).key;
    if (last < floor) last = to_key(-INFINITY);  // all that the filters removed are equal

    // Each thread takes a run of ids, so that a scan puts the ties in order.
    const int run = ceil_div(size, kMaxThreads);
    const int begin = threadIdx.x * run;
    const int end = min(begin + run, size);
    int ties = 0;
    for (int i = begin; i < end; ++i) {
      const uint32_t key = to_key(kept(i));
      if (key > last) top[atomicAdd(&listed, 1)] = {i, value(i)};
      ties += key == last;
    }
    const int earlier_ties = static_cast<int>(block_scan(ties).before);  // its barrier completes `listed`
    for (int i = begin, place = listed + earlier_ties; ties > 0 && i < end && place < count; ++i) {
      if (to_key(kept(i)) == last) top[place++] = {i, value(i)};
    }
  }

  const float* logits;
  int size;
  uint32_t floor = 0;  // logits with a lower key count as minus infinity
  float factor = 1;
  float offset = 0;
};

}  // namespace quire::cuda
