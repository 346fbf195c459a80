#pragma once

#include <cuda_runtime_api.h>

#include "cuda/sm90/dense_gemm.h"

// The product of a few tokens and a matrix with few outputs, such as a router. It splits each sum over a block's warps,
// so it rounds otherwise than the dense product.
namespace quire::cuda::sm90 {

// For 16-bit operands and a float32 output, with no scale, bias or gate.
void launch_slim(const DenseGemm& gemm, cudaStream_t stream);

}  // namespace quire::cuda::sm90
