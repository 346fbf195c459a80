#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/integers.h"

namespace quire::cuda {

// From 8-bit codes as a checkpoint stores them to rows of signed bytes, each its code less 128.
struct Int8Repack {
  Packing packing = Packing::bytes;  // any but `awq`
  int outputs = 0;
  int inputs = 0;
  const uint8_t* stored = nullptr;
  const int32_t* order = nullptr;  // the input at each place in a row; null for their own order
  int depth = 0;                   // bytes in a row. Those past the inputs are 0
  int8_t* rows = nullptr;          // [outputs, depth]
  int32_t* row_sums = nullptr;     // [outputs]
};

void launch(const Int8Repack& args, cudaStream_t stream);

}  // namespace quire::cuda
