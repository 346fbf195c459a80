#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/dtype.h"

// The product of FP8 weights and 16-bit inputs, on any GPU. The weights are widened in registers.
namespace quire::cuda::sm80 {

// Outputs that lie together in the tiled weights, and that share a block scale.
inline constexpr int kStripRows = 16;

// `outputs` and `inputs` are multiples of 16.
struct WideningGemm {
  int tokens = 0;
  int outputs = 0;
  int inputs = 0;
  DType type = DType::bf16;             // or float16: of `in`, `bias` and `out`
  const void* in = nullptr;             // [tokens, inputs]
  const void* weights = nullptr;        // from `tile_weights`
  const float* row_scales = nullptr;    // [outputs], as `tile_weights` left them
  const float* block_scales = nullptr;  // [outputs / kStripRows, ceil(inputs / 128)], a further factor; or null
  const void* bias = nullptr;           // [outputs]; or null
  void* out = nullptr;                  // [tokens, outputs]
  void* workspace = nullptr;            // `widening_gemm_workspace` bytes, zeroed once when allocated
  bool whole_sums = false;              // none is split, so a token's result depends on nothing but that token
};

struct TileWeights {
  int outputs = 0;
  int inputs = 0;
  const void* codes = nullptr;  // E4M3 [outputs, inputs]
  void* tiled = nullptr;        // `tiled_bytes`
  float* row_scales = nullptr;  // a row with a NaN code gets a NaN scale, so that the product need not look for any
};

int64_t tiled_bytes(int64_t outputs, int64_t inputs);
void tile_weights(const TileWeights& args, cudaStream_t stream);

int64_t widening_gemm_workspace(int processors);
void launch(const WideningGemm& gemm, int processors, cudaStream_t stream);

}  // namespace quire::cuda::sm80
