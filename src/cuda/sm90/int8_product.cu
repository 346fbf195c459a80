#include "cuda/sm90/any_width.cuh"
#include "cuda/sm90/dense_pipeline.cuh"
#include "cuda/sm90/int8_product.h"

namespace quire::cuda::sm90 {
namespace {

static_assert(kInt8Step == kChunkBytes);

// The lists of any_width.cuh, with integer registers and without the factors that only floats have.
#undef QUIRE_SUMS_4
#undef QUIRE_AT_WIDTH
#define QUIRE_SUMS_4(i) "+r"(d[i][0]), "+r"(d[i][1]), "+r"(d[i][2]), "+r"(d[i][3])
#define QUIRE_AT_WIDTH(n, kind)                                                         \
  if constexpr (8 * kGroups == (n)) {                                                   \
    asm volatile(                                                                       \
        "{ .reg .b64 a, b; mov.b64 a, {%0, 0x40000040}; mov.b64 b, {%1, 0x40000040}; "  \
        "wgmma.mma_async.sync.aligned.m64n" #n kind " {" QUIRE_LIST_##n "}, a, b, 1; }" \
        : "+r"(a), "+r"(b), QUIRE_ROW_##n);                                             \
  }

// `multiply_rows`, for signed bytes.
template <int kGroups>
__device__ void multiply_bytes(int (&d)[kGroups][4], uint32_t a, uint32_t b) {
  static_assert(kGroups % 2 == 0 && kGroups <= 32);
  QUIRE_AT_ANY_WIDTH("k32.s32.s8.s8")
}

struct ZeroPoints {
  const int32_t* of_tokens;  // or null
  const int32_t* row_sums;
};

// What the tokens' zero points take from a tile's sums. Sum [i][2 * half + j] of lane 4g + t is of token 8 * half + g
// and column 8i + 2t + j. A gated tile has its gates in the first half of its columns.
template <int kGroups>
__device__ void start_sums(int (&sums)[kGroups][4], const DenseGemm& gemm, ZeroPoints zeros, int token, int output) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const auto zero_of = [&](int half) {
    return __ldcg(zeros.of_tokens + min(token + 8 * half + lane / 4, gemm.tokens - 1));
  };
  const int first = -zero_of(0);
  const int second = -zero_of(1);
  const int to_multipliers = gemm.gated ? gemm.outputs / 2 - 4 * kGroups : 0;
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    const int row = output + 8 * i + lane % 4 * 2 + (i >= kGroups / 2 ? to_multipliers : 0);
    const int2 pair = __ldg(reinterpret_cast<const int2*>(zeros.row_sums + min(row, gemm.outputs - 2)));
    sums[i][0] = first * pair.x;
    sums[i][1] = first * pair.y;
    sums[i][2] = second * pair.x;
    sums[i][3] = second * pair.y;
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    int8_kernel(const __grid_constant__ dense::DenseParams params, ZeroPoints zeros) {
  using Consumer = dense::Consumer<S>;
  dense::run_block<S>(params, [&](Consumer& consumer, S::Shared& shared) {
    consumer.run(shared, [&](Consumer::Sums& floats, int token, int output) {
      int sums[Consumer::kGroups][4] = {};
      if (zeros.of_tokens) start_sums(sums, params.gemm, zeros, token, output);
      __builtin_assume(params.chunks > 0);  // a path around the loop would make the assembler await every product
      consumer.add_chunks(sums, 0, params.chunks, [&](uint32_t a, uint32_t b) { multiply_bytes(sums, a, b); });
#pragma unroll
      for (int i = 0; i < Consumer::kGroups; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) floats[i][j] = static_cast<float>(sums[i][j]);
      }
    });
  });
}

}  // namespace

DenseGemm as_dense(const Int8Product& product, bool gated) {
  return {.tokens = product.tokens,
          .outputs = product.outputs,
          .inputs = product.depth,
          .type = DType::e4m3,
          .in = product.in,
          .token_scales = product.token_scales,
          .weights = product.weights,
          .row_scales = product.row_scales,
          .bias = product.bias,
          .bias_type = product.bias_type,
          .gated = gated,
          .out = product.out,
          .out_type = product.out_type};
}

void launch(const Int8Product& product, bool gated, const DensePlan& plan, cudaStream_t stream) {
  dense::with_shape(plan, [&]<class S>(S) {
    dense::launch_tiles<S, int8_kernel<S>>(as_dense(product, gated), plan, stream,
                                           ZeroPoints{product.token_zeros, product.row_sums});
  });
}

}  // namespace quire::cuda::sm90
