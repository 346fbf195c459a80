#pragma once

#include <cstdint>
#include <numbers>
#include <type_traits>

#include "base/error.h"
#include "cuda/common/device.cuh"
#include "cuda/experts/banded.h"
#include "cuda/integer/unpack.cuh"
#include "cuda/sm80/gemm_ptx.cuh"

// What the kernels for banded weights share: from codes to operands, and from sums to outputs.
namespace quire::cuda {

inline constexpr int kOctet = 8;  // picks of one mma
inline constexpr int kPieceOperands = integer::kPiecePlaces / 16;
inline constexpr int kPieceVecs = integer::kPiecePlaces / kVec;  // of a row of inputs
inline constexpr int kLeastGroup = 32;

// These two are used as integer::Unpacker is.
template <DType kType>
class Fp8Unpacker {
 public:
  Fp8Unpacker() = default;
  __device__ Fp8Unpacker(uint32_t scales, uint32_t /*zeros*/) : scales_(as_pair(scales)) {}

  __device__ uint4 operand(const integer::Piece<8>& piece, int index) const {
    const uint32_t low = piece.word(2 * index);
    const uint32_t high = piece.word(2 * index + 1);
    return {weights<0>(low), weights<1>(low), weights<0>(high), weights<1>(high)};
  }

 private:
  using Pair = std::conditional_t<kType == DType::f16, __half2, __nv_bfloat162>;

  static __device__ Pair as_pair(uint32_t word) { return reinterpret_cast<const Pair&>(word); }

  template <int kRow>
  __device__ uint32_t weights(uint32_t word) const {
    const auto scale = kRow == 0 ? scales_.x : scales_.y;
    const Pair product = __hmul2(as_pair(sm80::widen_pair<kType, kRow>(word)), Pair(scale, scale));
    return reinterpret_cast<const uint32_t&>(product);
  }

  Pair scales_;
};

struct WideUnpacker {
  WideUnpacker() = default;
  __device__ WideUnpacker(uint32_t /*scales*/, uint32_t /*zeros*/) {}

  static __device__ uint4 operand(const integer::Piece<16>& piece, int index) { return piece.vectors[index]; }
};

template <Codes kCodes, DType kModelType>
struct Format {
  static constexpr DType kType = kModelType;
  static constexpr int kBits = bits_of(kCodes);
  static constexpr bool kScaled = kCodes != Codes::wide;
  static constexpr bool kInteger = kScaled && kCodes != Codes::e4m3;
  static constexpr int kPieceVectors = 8 * kBits;  // of a strip
  using Piece = integer::Piece<kBits>;
  using Unpacker = std::conditional_t<kInteger, integer::Unpacker<kType, kBits>,
                                      std::conditional_t<kScaled, Fp8Unpacker<kType>, WideUnpacker>>;

  // From a pair's entries. `zeros` counts only if the layer has any.
  static __device__ Unpacker unpacker(uint32_t scales, uint32_t zeros, bool has_zeros) {
    if constexpr (kInteger) return Unpacker(scales, has_zeros ? zeros : integer::kMiddleZeros<kBits>);
    return Unpacker(scales, 0);
  }
};

// Calls `use` with the weights' Format. Only a tier that is `kWithWide` has kernels for wide codes.
template <bool kWithWide>
void with_format(const BandedWeights& weights, auto use) {
  const auto attempt = [&]<Codes kCodes, DType kType>() {
    if constexpr (is_compiled(kCodes, kType) && (kWithWide || kCodes != Codes::wide)) {
      if (weights.codes == kCodes && weights.type == kType) {
        use(Format<kCodes, kType>());
        return true;
      }
    }
    return false;
  };
  const auto either = [&]<Codes kCodes>() {
    return attempt.template operator()<kCodes, DType::f16>() || attempt.template operator()<kCodes, DType::bf16>();
  };
  const bool found = either.template operator()<Codes::int4>() || either.template operator()<Codes::int8>() ||
                     either.template operator()<Codes::e4m3>() || either.template operator()<Codes::wide>();
  QUIRE_CHECK(found);
}

// What a lane does to the sums of its two rows of a strip.
class RowTerms {
 public:
  RowTerms() = default;

  // `strip` counts from the expert's first.
  __device__ RowTerms(const BandedWeights& weights, int expert, int strip)
      : pair_(strip * integer::kStripPairs + static_cast<int>(threadIdx.x % kWarp / 4)) {
    const int64_t index = int64_t{expert} * weights.layout.bands * integer::kBandPairs + pair_;
    if (weights.row_scales) scales_ = __ldg(reinterpret_cast<const float2*>(weights.row_scales) + index);
    if (weights.bias) bias_ = __ldg(reinterpret_cast<const float2*>(weights.bias) + index);
  }

  __device__ int pair() const { return pair_; }
  __device__ float2 apply(float even, float odd) const {
    return {fmaf(even, scales_.x, bias_.x), fmaf(odd, scales_.y, bias_.y)};
  }

 private:
  int pair_ = 0;
  float2 scales_{1, 1};
  float2 bias_{0, 0};
};

template <DType kType>
__device__ uint16_t activate(float2 gate_and_up) {
  const auto [gate, up] = gate_and_up;
  const float silu = __fdividef(gate, 1 + fast_exp2(-std::numbers::log2e_v<float> * gate));
  return static_cast<uint16_t>(pack_pair(silu * up, 0, kType));
}

// A strip's sums for the `rows` picks from `first_row` on.
template <DType kType, int kOctets>
__device__ void write_strip(const BandedProduct& product, const RowTerms& terms, const float (&sums)[kOctets][4],
                            int first_row, int rows) {
  const int pairs = product.weights.layout.outputs / 2;
  const int first = 2 * static_cast<int>(threadIdx.x % 4);
  const int64_t start = int64_t{first_row + first} * pairs + terms.pair();
  const int left = terms.pair() < pairs ? rows - first : 0;
  const auto put = [&](auto* out, auto encode) {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const auto value = encode(terms.apply(sums[i / 2][i % 2], sums[i / 2][2 + i % 2]));
      if (i / 2 * kOctet + i % 2 < left) *out = value;
      out += i % 2 == 0 ? pairs : (kOctet - 1) * pairs;
    }
  };
  if (product.weights.layout.gated) {
    put(static_cast<uint16_t*>(product.out) + start, [](float2 both) { return activate<kType>(both); });
  } else {
    put(static_cast<uint32_t*>(product.out) + start, [](float2 both) { return pack_pair(both.x, both.y, kType); });
  }
}

}  // namespace quire::cuda
