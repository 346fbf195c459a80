#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "base/dtype.h"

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

inline constexpr int kChunkBytes = 128;  // of each row: what the copy engine swizzles

struct DenseTile {
  int tokens;   // 64 for each warpgroup
  int outputs;  // a multiple of 32 if gated
};

inline constexpr auto kDenseTiles = std::to_array<DenseTile>({{64, 16},
                                                              {64, 32},
                                                              {64, 48},
                                                              {64, 64},
                                                              {64, 128},
                                                              {128, 32},
                                                              {128, 48},
                                                              {128, 64},
                                                              {128, 96},
                                                              {128, 128},
                                                              {128, 160},
                                                              {128, 192},
                                                              {128, 224},
                                                              {128, 256}});

struct DensePlan {
  int tile = 0;   // in kDenseTiles
  int depth = 1;  // chunks in a step, a power of two; 1 unless rows are whole chunks
  int ring_bytes = 0;
  // A cluster's blocks take neighbouring tiles, and fetch once what they have in common.
  int cluster_tokens = 1;   // or 2
  int cluster_outputs = 1;  // a power of two
  int clusters = 0;
  int window = 32;  // steps of weights in flight
  int lead = 0;     // the next kernel may start this many steps before the last is fetched
};

// How many clusters of this many blocks the GPU runs at once.
int resident_clusters(int blocks);

void launch(const DenseGemm& gemm, const DensePlan& plan, cudaStream_t stream);

}  // namespace quire::cuda::sm90
