#pragma once

#include <cstdint>

#include "backend/backend.h"

// Which kernel a linear layer gets.
namespace quire::cuda {

enum class GemmKernel : uint8_t {
  dense,     // no scale changes along a sum: sm90::DenseGemm, or cuBLASLt
  blocks,    // sm90::BlockGemm: FP8 inputs scaled by group
  widening,  // sm80::WideningGemm: FP8 weights with 16-bit inputs
};

// All but `bytes`. Throws Error for a layer that no kernel can run.
Choice choose_gemm(const LayerDesc& layer, KernelTier tier);
GemmKernel kernel_of(const Choice& choice);

}  // namespace quire::cuda
