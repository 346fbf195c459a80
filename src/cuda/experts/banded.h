#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cuda/experts/plan.h"
#include "cuda/experts/routing.h"
#include "cuda/integer/layout.h"

// The products of experts whose weights lie as integer/layout.h says. Floating-point weights can lie that way too:
//
// - A lane's words of a piece hold its 16 registers in order, in 16 or 32 bits each.
// - With E4M3, `scales` has the share of each group's scale that fits 16 bits, and a float for each row has the rest.
namespace quire::cuda {

enum class Codes : uint8_t { int4, int8, e4m3, wide };

constexpr int bits_of(Codes codes) { return codes == Codes::int4 ? 4 : codes == Codes::wide ? 16 : 8; }

constexpr bool is_compiled([[maybe_unused]] Codes codes, [[maybe_unused]] DType type) {
#ifdef QUIRE_ONE_VARIANT
  return codes == Codes::int4 && type == DType::f16;
#else
  return true;
#endif
}

struct BandedWeights {
  integer::Layout layout;
  Codes codes = Codes::wide;
  DType type = DType::bf16;  // the model's
  const void* values = nullptr;
  const uint32_t* scales = nullptr;   // null if wide
  const uint16_t* zeros = nullptr;    // or null
  const float* row_scales = nullptr;  // [experts, bands * 256 rows]; or null
  const float* bias = nullptr;        // likewise
};

// A gated one gives silu(gate) * up.
struct BandedProduct {
  BandedWeights weights;
  TileList tiles;
  const void* in = nullptr;  // a row for each pick; or for each token, if `members` is given
  // Routes::members, and the length of its rows. A product that has them directly follows `route`.
  const uint16_t* members = nullptr;
  int tokens = 0;
  void* out = nullptr;  // a row for each pick
};

// A pick's row is token * top_k + its rank in the token. The gated product takes tokens to picks, and the other picks
// to tokens, as ExpertsArgs says.
struct LoneProduct {
  BandedWeights weights;
  Tensor logits;
  int top_k = 0;
  bool normalize = false;
  bool shared = false;
  const void* in = nullptr;
  void* out = nullptr;
};

namespace sm80 {
void launch(const LoneProduct& product, cudaStream_t stream);
void launch_narrow(const BandedProduct& product, int tile, cudaStream_t stream);
}  // namespace sm80

// Not for wide codes.
namespace sm90 {
void launch(const LoneProduct& product, cudaStream_t stream);
void launch_narrow(const BandedProduct& product, int tile, cudaStream_t stream);
void launch_broad(const BandedProduct& product, int processors, cudaStream_t stream);
}  // namespace sm90

}  // namespace quire::cuda
