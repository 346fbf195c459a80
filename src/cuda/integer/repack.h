#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "cuda/integer/layout.h"

// The kernels that put stored matrices, once on the device, into the layout.
namespace quire::cuda::integer {

struct StoredTensor {
  int64_t offset = 0;  // in bytes
  int64_t cols = 0;    // 0 if there is none
};

// An IntegerMatrix on the device.
struct StoredPart {
  int64_t first_output = 0;  // counted through all experts
  Packing packing = Packing::rows;
  DType scale_type = DType::f16;
  StoredTensor codes, zeros, scales;
};

struct Repack {
  Layout layout;
  DType type = DType::f16;  // the model's
  const std::byte* stored = nullptr;
  const StoredPart* parts = nullptr;
  int part_count = 0;
  const int32_t* order = nullptr;  // or null
  void* values = nullptr;
  uint32_t* scales = nullptr;
  uint16_t* zeros = nullptr;  // or null
};

void launch(const Repack& repack, cudaStream_t stream);

}  // namespace quire::cuda::integer
