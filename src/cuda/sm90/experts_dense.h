#pragma once

#include <cuda_runtime_api.h>

#include "cuda/experts/plan.h"
#include "cuda/experts/routing.h"
#include "cuda/sm90/dense_gemm.h"

namespace quire::cuda::sm90 {

// The dense product, with each expert's matrix for its own rows. It must not directly follow `route`.
struct ExpertsDense {
  DenseGemm gemm;  // `tokens` counts picks. Weights and row scales go expert by expert. It has no bias
  int experts = 0;
  TileList tiles;
};

void launch(const ExpertsDense& product, const ProductPlan& plan, int processors, cudaStream_t stream);

}  // namespace quire::cuda::sm90
