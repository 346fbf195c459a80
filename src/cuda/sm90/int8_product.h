#pragma once

#include <cuda_runtime_api.h>

#include "cuda/int8/product.h"
#include "cuda/sm90/dense_gemm.h"

// The product of INT8 matrices on Hopper: the dense product, with integer sums.
namespace quire::cuda::sm90 {

// The FP8 product that has the same bytes and tensor-core rate, and so the same best plan. If `gated`, the output has
// 16 bits and is half as wide.
DenseGemm as_dense(const Int8Product& product, bool gated);

void launch(const Int8Product& product, bool gated, const DensePlan& plan, cudaStream_t stream);

}  // namespace quire::cuda::sm90
