#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cuda/int8/product.h"

// The product of INT8 matrices, on any GPU.
namespace quire::cuda::sm80 {

int64_t int8_workspace(int processors);

// `workspace` has `int8_workspace` bytes, zeroed once when allocated.
void launch(const Int8Product& product, void* workspace, int processors, cudaStream_t stream);

struct Int8Groups {
  const Int8Group* table = nullptr;  // [count, outputs]
  int count = 0;
  int size = 0;  // in inputs: a power of two from 32 on, unless there is one group
};

// With `groups` in place of the rows' scales and sums. The exact sums of each 32 terms are scaled and added in order,
// so here too a token's result depends on nothing but that token.
void launch(const Int8Product& product, const Int8Groups& groups, cudaStream_t stream);

}  // namespace quire::cuda::sm80
