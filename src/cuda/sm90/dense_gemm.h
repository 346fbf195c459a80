#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/dtype.h"
#include "cuda/sm90/dense_tiles.h"

// The product of 16-bit or FP8 matrices in which no scale changes along a sum, on Hopper. No sum is split, and every
// plan adds in the same order, so a token's result depends on nothing but that token.
namespace quire::cuda::sm90 {

// The tensor cores keep about 14 bits of an FP8 sum. Over this many terms it loses 0.13%, less than bfloat16 rounds
// off.
inline constexpr int kShortSum = 4096;

struct DenseGemm {
  int tokens = 0;
  int outputs = 0;
  int inputs = 0;                       // rows are a multiple of 16 bytes
  DType type = DType::e4m3;             // of both operands
  const void* in = nullptr;             // [tokens, inputs]
  const float* token_scales = nullptr;  // [tokens]; or null
  const void* weights = nullptr;        // [outputs, inputs]
  const float* row_scales = nullptr;    // [outputs]; or null
  const void* bias = nullptr;           // [outputs]; or null
  DType bias_type = DType::bf16;
  bool gated = false;  // gives silu(the first half of the outputs) * the second half * `gated_factor`
  float gated_factor = 1;
  void* out = nullptr;           // [tokens, outputs], or half as wide if gated
  DType out_type = DType::bf16;  // 16 bits; E4M3 if gated; float32 if not
};

// How many clusters of this many blocks the GPU runs at once.
int resident_clusters(int blocks);

void launch(const DenseGemm& gemm, const DensePlan& plan, cudaStream_t stream);

}  // namespace quire::cuda::sm90
