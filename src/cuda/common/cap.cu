// The soft cap on logits.
#include "cuda/common/device.cuh"
#include "cuda/common/kernels.h"

namespace quire::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 8;  // loads that a thread has in flight, each of one logit since rows need not be aligned

__global__ void __launch_bounds__(kThreads) cap_logits_kernel(CapLogitsArgs args, int64_t count) {
  auto* logits = static_cast<float*>(args.logits.data);
  const auto index = [](int n) { return (int64_t{blockIdx.x} * kBatch + n) * kThreads + threadIdx.x; };
  float values[kBatch];
#pragma unroll
  for (int n = 0; n < kBatch; ++n) values[n] = index(n) < count ? logits[index(n)] : 0;
  const float inverse = 1 / args.cap;
#pragma unroll
  for (int n = 0; n < kBatch; ++n) {
    if (index(n) < count) logits[index(n)] = args.cap * tanhf(values[n] * inverse);
  }
}

}  // namespace

void launch(const CapLogitsArgs& args, cudaStream_t stream) {
  const int64_t count = args.logits.count();
  run("launching cap_logits", cap_logits_kernel, {dim3(ceil_div(count, kBatch * kThreads)), kThreads}, stream, args,
      count);
}

}  // namespace quire::cuda
