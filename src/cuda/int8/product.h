#pragma once

#include <cstdint>

#include "base/dtype.h"

namespace quire::cuda {

// The rows of both operands are padded to a multiple of this many codes.
inline constexpr int kInt8Step = 128;

// A code less its zero point is at most 255 in size and a weight 128, so a sum of this many terms fits 32 bits.
inline constexpr int kMostInt8Inputs = 1 << 16;

// out[t][o] = token_scales[t] * row_scales[o] * (in[t] . weights[o] - token_zeros[t] * row_sums[o]) + bias[o]. The
// bracket is exact, so a token's result depends on nothing but that token.
struct Int8Product {
  int tokens = 0;
  int outputs = 0;                       // a multiple of 8
  int depth = 0;                         // a multiple of kInt8Step
  const int8_t* in = nullptr;            // [tokens, depth]
  const float* token_scales = nullptr;   // [tokens]
  const int32_t* token_zeros = nullptr;  // [tokens]; null if all are 0
  const int8_t* weights = nullptr;       // [outputs, depth]
  const float* row_scales = nullptr;     // [outputs]
  const int32_t* row_sums = nullptr;     // [outputs]
  const void* bias = nullptr;            // [outputs]; or null
  DType bias_type = DType::bf16;
  void* out = nullptr;           // [tokens, outputs]
  DType out_type = DType::bf16;  // 16 bits or float32
};

// Of some of an output's weights, which stand for (byte - zero) * scale.
struct alignas(8) Int8Group {
  float scale;
  int32_t zero;
};

}  // namespace quire::cuda
