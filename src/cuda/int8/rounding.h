#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/integers.h"
#include "base/tensor.h"

// Rounds a product's input to INT8, as Int8Input says.
namespace quire::cuda {

struct Rounding {
  Tensor in;  // 16 bits, a multiple of 8 wide
  Int8Input rule;
  const int32_t* order = nullptr;  // the input that each code is of; null for their own order
  int depth = 0;                   // codes in a row. Those past the inputs stand for 0
  int8_t* codes = nullptr;         // [tokens, depth]
  float* scales = nullptr;         // [tokens]; NaN if one of the token's quotients is
  int32_t* zeros = nullptr;        // [tokens]
};

// Its source is compiled once for each tier, so that on Hopper it can start early.
namespace sm80 {
void launch(const Rounding& args, cudaStream_t stream);
}

namespace sm90 {
void launch(const Rounding& args, cudaStream_t stream);
}

}  // namespace quire::cuda
