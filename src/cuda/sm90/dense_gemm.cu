// The dense product of 16-bit and FP8 matrices.
#include "cuda/sm90/any_width.cuh"
#include "cuda/sm90/dense_gemm.h"
#include "cuda/sm90/dense_pipeline.cuh"

namespace quire::cuda::sm90 {
namespace {

using dense::DenseParams;
using dense::kMaxSharedBytes;
using dense::Shape;

template <DType kType>
__device__ void add_chunks(auto& consumer, auto& sums, int begin, int end) {
  consumer.add_chunks(sums, begin, end, [&](uint32_t a, uint32_t b) { multiply_rows<kType>(sums, a, b); });
}

// There are no registers for a second set of floats. So after each kShortSum terms the upper half of each sum is set
// aside, two to a word, and the tensor cores go on from the small remainder. The first of two reads as the whole
// word, which does no harm, since the same is subtracted and added.
template <int kGroups>
__device__ void add_fp8(auto& consumer, float (&sums)[kGroups][4], const int& chunks) {
  uint32_t aside[kGroups][2] = {};
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) visit(sums[i][2 * half], sums[i][2 * half + 1], aside[i][half]);
    }
  };
#pragma unroll 1
  for (int chunk = 0;;) {
    const int end = min(chunk + kShortSum / kChunkBytes, chunks);
    add_chunks<DType::e4m3>(consumer, sums, chunk, end);
    each([](float& first, float& second, uint32_t word) {
      first += __uint_as_float(word);
      second += __uint_as_float(word << 16);
    });
    chunk = end;
    if (chunk == chunks) return;
    each([](float& first, float& second, uint32_t& word) {
      word = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x3276);
      first -= __uint_as_float(word);
      second -= __uint_as_float(word << 16);
    });
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1) dense_gemm_kernel(const __grid_constant__ DenseParams params) {
  using Consumer = dense::Consumer<S>;
  dense::run_block<S>(params, [&](Consumer& consumer, S::Shared& shared) {
    consumer.run(shared, [&](Consumer::Sums& sums, int, int) {
      if (params.gemm.type == DType::e4m3) {
        add_fp8(consumer, sums, params.chunks);
      } else if (params.gemm.type == DType::bf16) {
        add_chunks<DType::bf16>(consumer, sums, 0, params.chunks);
      } else {
        add_chunks<DType::f16>(consumer, sums, 0, params.chunks);
      }
    });
  });
}

}  // namespace

int resident_clusters(int blocks) {
  using S = Shape<0>;
  allow_shared_bytes<dense_gemm_kernel<S>, kMaxSharedBytes>();
  cudaLaunchAttribute size{.id = cudaLaunchAttributeClusterDimension};
  size.val.clusterDim = {static_cast<unsigned>(blocks), 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks), dim3(S::kThreads), kMaxSharedBytes, nullptr, &size, 1};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, reinterpret_cast<const void*>(dense_gemm_kernel<S>), &config),
        "counting the GPU's clusters");
  return clusters;
}

void launch(const DenseGemm& gemm, const DensePlan& plan, cudaStream_t stream) {
  dense::with_shape(plan, [&]<class S>(S) { dense::launch_tiles<S, dense_gemm_kernel<S>>(gemm, plan, stream); });
}

}  // namespace quire::cuda::sm90
