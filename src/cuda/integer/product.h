#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cuda/integer/layout.h"
#include "cuda/integer/plan.h"

// What the product of integer weights and 16-bit inputs takes, on either tier.
namespace quire::cuda::integer {

// A kernel is compiled for each tile, 16-bit type and size of code. CI's build keeps one type and size.
constexpr bool is_built([[maybe_unused]] DType type, [[maybe_unused]] int bits) {
#ifdef QUIRE_ONE_VARIANT
  return type == DType::bf16 && bits == 4;
#else
  return true;
#endif
}

struct Product {
  Layout layout;
  int tokens = 0;
  DType type = DType::bf16;
  const void* in = nullptr;  // [tokens, inputs], by place
  const void* values = nullptr;
  const uint32_t* scales = nullptr;
  const uint16_t* zeros = nullptr;  // or null
  const float* bias = nullptr;      // or null
  void* out = nullptr;              // [tokens, outputs], or if gated silu(gate) * up, half as wide
  float* partials = nullptr;        // [slots, width, kBandRows]
};

// out[token, place] = in[token, order[place]], in 16 bits.
struct Reorder {
  int tokens = 0;
  int inputs = 0;
  const int32_t* order = nullptr;
  const void* in = nullptr;
  void* out = nullptr;
};

}  // namespace quire::cuda::integer

namespace quire::cuda::sm80 {
// A step of its schedule is a piece.
void launch(const integer::Product& product, const integer::Plan& plan, cudaStream_t stream);
void launch(const integer::Reorder& reorder, cudaStream_t stream);
}  // namespace quire::cuda::sm80

namespace quire::cuda::sm90 {
// A step of its schedule is two pieces.
void launch(const integer::Product& product, const integer::Plan& plan, cudaStream_t stream);
// What that calls if the plan is slim.
void launch_slim(const integer::Product& product, const integer::Plan& plan, cudaStream_t stream);
void launch(const integer::Reorder& reorder, cudaStream_t stream);
}  // namespace quire::cuda::sm90
