#pragma once

#include <cstddef>
#include <cstdint>

#include "base/math.h"
#include "cuda/common/vendor.cuh"
#include "cuda/runtime.h"

// What the kernels share: 16-byte accesses, reductions, and launching.
//
// The 16-bit type is a run-time argument wherever memory is the bound. The branch is uniform, and builds stay short.
namespace quire::cuda {

inline constexpr int kMaxThreads = 1024;
inline constexpr int kVec = 8;  // channels that a thread handles at once

struct Vec {
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  float values[kVec];
};

// The `index`th run of kVec channels from `base`.
__device__ inline Vec load(const float* base, int64_t index) {
  const float4 low = reinterpret_cast<const float4*>(base)[2 * index];
  const float4 high = reinterpret_cast<const float4*>(base)[2 * index + 1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ inline Vec unpack(uint4 bits, DType type) {
  const float2 a = unpack_pair(bits.x, type);
  const float2 b = unpack_pair(bits.y, type);
  const float2 c = unpack_pair(bits.z, type);
  const float2 d = unpack_pair(bits.w, type);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ inline uint4 pack(const Vec& v, DType type) {
  return {pack_pair(v[0], v[1], type), pack_pair(v[2], v[3], type), pack_pair(v[4], v[5], type),
          pack_pair(v[6], v[7], type)};
}

__device__ inline Vec load(const void* base, int64_t index, DType type) {
  return unpack(static_cast<const uint4*>(base)[index], type);
}

// In 16 bits as they are, or in E4M3 after multiplying by `fp8_factor`.
__device__ inline void store(void* base, int64_t index, DType type, const Vec& v, float fp8_factor = 1) {
  if (type == DType::e4m3) {
    const auto at = [&](int i) { return v[i] * fp8_factor; };
    static_cast<uint2*>(base)[index] = {pack_e4m3(at(0), at(1), at(2), at(3)), pack_e4m3(at(4), at(5), at(6), at(7))};
  } else {
    static_cast<uint4*>(base)[index] = pack(v, type);
  }
}

__device__ inline float sum_of_squares(const Vec& v) {
  float sum = 0;
  for (const float value : v.values) sum += value * value;
  return sum;
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {  // of floats, it passes over a NaN
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each aligned run of `lanes` lanes, a power of two. Every lane gets the result.
template <class T, class Op>
__device__ T lane_reduce(T value, Op op, int lanes = kWarp) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) value = op(value, lane_xor(value, mask));
  return value;
}

// Over a block of whole warps, in a fixed order. Every thread gets the result.
template <class T, class Op>
__device__ T block_reduce(T value, Op op, T neutral) {
  __shared__ T by_warp[kMaxThreads / kWarp];
  const int lane = threadIdx.x % kWarp;
  value = lane_reduce(value, op);
  __syncthreads();  // an earlier call's readers
  if (lane == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lane_reduce(lane < blockDim.x / kWarp ? by_warp[lane] : neutral, op);
}

using Count = unsigned long long;  // the type that CUDA's 64-bit atomics and shuffles take

struct Scan {
  Count before;  // the sum over lower threads
  Count total;
};

// Over a block of kMaxThreads threads.
__device__ inline Scan block_scan(Count value) {
  __shared__ Count by_warp[kMaxThreads / kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  Count through = value;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Count lower = lane_up(through, distance);
    if (lane >= distance) through += lower;
  }
  __syncthreads();  // an earlier call's readers
  if (lane == kWarp - 1) by_warp[warp] = through;
  __syncthreads();
  return {through - value + lane_reduce(lane < warp ? by_warp[lane] : 0, Sum()), lane_reduce(by_warp[lane], Sum())};
}

// True in the last of `blocks` blocks to arrive, which can then read what all of them wrote (past L1: use __ldcg). It
// leaves `arrivals` at zero for the next launch.
__device__ inline bool last_to_arrive(int* arrivals, int blocks) {
  __syncthreads();
  const bool last = threadIdx.x == 0 && count_in(arrivals) == blocks - 1;
  if (last) *arrivals = 0;
  return __syncthreads_or(last) != 0;
}

// Whole warps for `work` items, up to `most` threads.
inline int64_t threads_for(int64_t work, int64_t most = kMaxThreads) {
  return work < most ? round_up(work, kWarp) : most;
}

// A kernel must ask for more than 48 KB of shared memory.
template <auto kKernel, int kBytes>
void allow_shared_bytes() {
  static const cudaError_t status =
      cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel), cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  check(status, "reserving shared memory");
}

template <class... Args>
void run(const char* doing, void (*kernel)(Args...), const Grid& grid, cudaStream_t stream, Args... args) {
  void* pointers[] = {&args...};
  launch_kernel(doing, reinterpret_cast<const void*>(kernel), grid, stream, pointers);
}

}  // namespace quire::cuda
