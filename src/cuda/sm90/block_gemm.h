#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/dtype.h"

// The product of FP8 weights scaled by block and FP8 inputs scaled by group, on Hopper.
namespace quire::cuda::sm90 {

// Fused matrices start their blocks at their own first rows, so scales are kept for each run of this many outputs.
inline constexpr int kScaleRows = 16;

// `outputs` and `inputs` are multiples of 16, and groups = ceil(inputs / 128).
struct BlockGemm {
  int tokens = 0;
  int outputs = 0;
  int inputs = 0;
  const void* in = nullptr;             // E4M3 [tokens, inputs]
  const float* in_scales = nullptr;     // [tokens, groups]
  const void* weights = nullptr;        // E4M3 [outputs, inputs]
  const float* block_scales = nullptr;  // [outputs / kScaleRows, groups]
  const float* row_scales = nullptr;    // [outputs], a further factor; or null
  const void* bias = nullptr;           // [outputs] of `out_type`; or null
  void* out = nullptr;                  // [tokens, outputs]
  DType out_type = DType::bf16;         // or float16
  void* workspace = nullptr;            // `block_gemm_workspace` bytes, zeroed once when allocated
  bool whole_sums = false;              // none is split, so a token's result depends on nothing but that token
};

int64_t block_gemm_workspace(int processors);
void launch(const BlockGemm& gemm, int processors, cudaStream_t stream);

}  // namespace quire::cuda::sm90
