#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cuda/experts/banded.h"

namespace quire::cuda {

// From floating-point weights as gemm/packing.h lays them out, row-major and expert after expert, to banded ones.
struct Banding {
  integer::Layout layout;
  DType type = DType::bf16;
  const void* values = nullptr;
  const float* row_scales = nullptr;    // null if wide
  const float* block_scales = nullptr;  // or null
  void* banded_values = nullptr;
  uint32_t* banded_scales = nullptr;
  float* banded_row_scales = nullptr;  // a row with a NaN code gets a NaN, so that the product need not look for any
};

void launch(const Banding& args, cudaStream_t stream);

}  // namespace quire::cuda
