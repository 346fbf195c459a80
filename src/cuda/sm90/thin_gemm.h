#pragma once

#include "cuda/sm90/dense_gemm.h"

// A dense product of so few tokens that only reading the weights counts. Its sums are split, so its results differ in
// their last bits from those of a DensePlan.
namespace quire::cuda::sm90 {

inline constexpr int kThinTokens = 32;  // the most that it takes
inline constexpr int kThinRows = 64;    // of weights, in a block

struct ThinPlan {
  int splits = 1;  // of the inputs: 1, 2, 4 or 8, and at most the chunks of a row
  int ring_bytes = 0;
  int window = 2;  // chunks of weights in flight
};

void launch(const DenseGemm& gemm, const ThinPlan& plan, cudaStream_t stream);

}  // namespace quire::cuda::sm90
