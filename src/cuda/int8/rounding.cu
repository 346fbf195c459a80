#include "cuda/common/device.cuh"
#include "cuda/common/kernels.h"
#include "cuda/int8/rounding.h"

namespace quire::cuda::QUIRE_TIER {
namespace {

// Codes must be those that the CPU makes: hence true divisions, here and below.
__device__ Int8Input fit(const uint16_t* row, int vecs, DType type, Int8Input rule) {
  float below = 0;  // how far the row reaches on either side of 0, passing over a NaN
  float above = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < vecs; i += blockDim.x) {
    const Vec v = load(row, i, type);
    for (const float value : v.values) {
      below = fmaxf(below, -value);
      above = fmaxf(above, value);
    }
  }
  if (rule.kind == Int8Input::token) {
    return {rule.kind, fmaxf(block_reduce(fmaxf(below, above), Max(), 0.0F), kMinAmax) / 127};
  }
  below = block_reduce(below, Max(), 0.0F);
  const float scale = fmaxf(block_reduce(above, Max(), 0.0F) + below, kMinAmax) / 255;
  return {rule.kind, scale, __float2int_rn(below / scale - 128)};
}

__device__ Vec gather(const uint16_t* row, const int32_t* inputs, DType type) {
  Vec v;
  for (int c = 0; c < kVec; ++c) v[c] = unpack_pair(row[inputs[c]], type).x;
  return v;
}

// A block for each token.
__global__ void __launch_bounds__(kMaxThreads) round_kernel(Rounding args) {
  let_next_start();
  const DType type = args.in.dtype;
  const int vecs = static_cast<int>(args.in.cols / kVec);
  const uint16_t* row = static_cast<const uint16_t*>(args.in.data) + blockIdx.x * args.in.cols;
  auto* codes = reinterpret_cast<uint2*>(args.codes + int64_t{blockIdx.x} * args.depth);
  await_previous();
  const Int8Input rule = args.rule.kind == Int8Input::fixed ? args.rule : fit(row, vecs, type, args.rule);

  bool nan = false;
  for (int i = threadIdx.x; i < args.depth / kVec; i += blockDim.x) {
    const Vec v = i >= vecs    ? Vec{}
                  : args.order ? gather(row, args.order + int64_t{i} * kVec, type)
                               : load(row, i, type);
    uint32_t words[2] = {};
#pragma unroll
    for (int c = 0; c < kVec; ++c) {
      const float quotient = v[c] / rule.scale;
      nan |= isnan(quotient);
      const int code = min(max(__float2int_rn(quotient), -128 - rule.zero), 127 - rule.zero) + rule.zero;
      words[c / 4] |= (static_cast<uint32_t>(code) & 0xff) << c % 4 * 8;
    }
    codes[i] = {words[0], words[1]};
  }
  nan = __syncthreads_or(nan) != 0;
  if (threadIdx.x != 0) return;
  args.scales[blockIdx.x] = nan ? NAN : rule.scale;
  args.zeros[blockIdx.x] = rule.zero;
}

}  // namespace

void launch(const Rounding& args, cudaStream_t stream) {
  // Many tokens fill the GPU with small blocks, which wait less for each other's reductions.
  const int64_t most = args.in.rows > 256 ? 256 : kMaxThreads;
  const Grid grid{dim3(args.in.rows), threads_for(args.depth / kVec, most), 0, kStartsEarly};
  run("rounding to INT8", round_kernel, grid, stream, args);
}

}  // namespace quire::cuda::QUIRE_TIER
