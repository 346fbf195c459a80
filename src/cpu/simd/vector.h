#pragma once

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernels.h"

// Vectors of float32, and their way to and from each storage type.
namespace quire::cpu::QUIRE_ISA {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
using Ints = hn::Vec<hn::Rebind<int32_t, Floats>>;
inline constexpr Floats kF32;
inline constexpr hn::Rebind<uint32_t, Floats> kU32;
inline constexpr hn::Rebind<int32_t, Floats> kI32;
inline constexpr hn::Rebind<uint16_t, Floats> kU16;
inline constexpr hn::Rebind<int16_t, Floats> kI16;
inline constexpr hn::Rebind<uint8_t, Floats> kU8;
inline constexpr hn::Rebind<int8_t, Floats> kI8;
inline constexpr hn::Repartition<int16_t, Floats> kI16Pairs;
inline constexpr hn::Rebind<hwy::float16_t, Floats> kF16;
inline constexpr hn::Rebind<hwy::bfloat16_t, Floats> kBf16;
inline constexpr int kLanes = hn::MaxLanes(kF32);
static_assert(kMaxLanes % kLanes == 0);

inline constexpr float kInfinity = __builtin_inff();

HWY_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
HWY_INLINE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
HWY_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
HWY_INLINE Vec splat(float value) { return hn::Set(kF32, value); }

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_bits(Tag tag, const void* from) {
  return hn::BitCast(tag, hn::LoadU(hn::Repartition<uint8_t, Tag>(), static_cast<const uint8_t*>(from)));
}

template <class V>
HWY_INLINE void store_bits(V bits, void* to) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, bits), bytes, static_cast<uint8_t*>(to));
}

HWY_INLINE Vec widen_f16(hn::Vec<decltype(kU16)> bits) {
  const Vec value = hn::PromoteTo(kF32, hn::BitCast(kF16, bits));
#if HWY_ARCH_X86 && !defined(__F16C__)
  // Highway's emulation reads infinities and NaNs as numbers from 65536 up.
  return hn::Or(value, hn::IfThenElseZero(hn::Ge(hn::Abs(value), splat(65536)), splat(kInfinity)));
#else
  return value;
#endif
}

// From each lane's high byte. With a zero put before its exponent, E4M3 is a float16 of 1/256 its value.
HWY_INLINE Vec widen_e4m3(hn::Vec<decltype(kU16)> bits) {
  const auto half = hn::And(hn::BitCast(kU16, hn::ShiftRight<1>(hn::BitCast(kI16, bits))), hn::Set(kU16, 0xbf80));
  // Only a NaN carries into that zero.
  const auto with_nan = hn::OrAnd(half, hn::Add(half, hn::Set(kU16, 0x80)), hn::Set(kU16, 0x4000));
  return hn::Mul(widen_f16(with_nan), splat(256));
}

template <int kMantissaBits, uint32_t kBias>
HWY_INLINE hn::Vec<decltype(kU8)> narrow_fp8(Vec value, float largest) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr float kLeastNormal = 2.0F / (1U << kBias);
  const Vec magnitude = hn::Min(hn::Abs(value), splat(largest));
  const auto bits = hn::BitCast(kU32, magnitude);
  const auto odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(kU32, 1));
  const auto round_and_rebias = hn::Set(kU32, (1U << (kDropped - 1)) - 1 - ((127 - kBias) << 23));
  const auto normal = hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, odd), round_and_rebias));
  // Floats near this addend are spaced as the format's subnormals are, so the sum's low bits are the code.
  const auto subnormal = hn::BitCast(kU32, hn::Add(magnitude, splat(kLeastNormal * (1U << kDropped))));
  auto code = hn::IfThenElse(hn::RebindMask(kU32, hn::Lt(magnitude, splat(kLeastNormal))), subnormal, normal);
  code = hn::OrAnd(code, hn::ShiftRight<24>(hn::BitCast(kU32, value)), hn::Set(kU32, 0x80));
  return hn::TruncateTo(kU8, hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(value)), hn::Set(kU32, 0x7f), code));
}

// Elements of any floating-point type.
class Array {
 public:
  HWY_INLINE Array(const void* data, DType type)
      : data_(static_cast<std::byte*>(const_cast<void*>(data))),
        type_(type),
        size_(type == DType::f32 ? 4 : (type == DType::e4m3 || type == DType::e5m2 ? 1 : 2)) {}
  HWY_INLINE explicit Array(const float* data) : Array(data, DType::f32) {}
  HWY_INLINE Array(const Tensor& tensor, int64_t row) : Array(tensor.data, tensor.dtype) {
    data_ += row * tensor.cols * size_;
  }

  HWY_INLINE Array from(int64_t index) const { return {data_ + index * size_, type_}; }

  // These two branch, since a switch over all the types becomes a jump table, which is slower.
  HWY_INLINE Vec load(int64_t index) const {
    const std::byte* at = data_ + index * size_;
    if (type_ == DType::bf16) return hn::PromoteTo(kF32, load_bits(kBf16, at));
    if (size_ == 4) return load_bits(kF32, at);
    if (size_ == 2) return widen_f16(load_bits(kU16, at));
    const auto high_bytes = hn::ShiftLeft<8>(hn::PromoteTo(kU16, load_bits(kU8, at)));
    return type_ == DType::e4m3 ? widen_e4m3(high_bytes) : widen_f16(high_bytes);
  }

  HWY_INLINE void store(int64_t index, Vec value) const {
    std::byte* at = data_ + index * size_;
    if (type_ == DType::bf16) return store_bits(hn::DemoteTo(kBf16, value), at);
    if (size_ == 4) return store_bits(value, at);
    if (size_ == 2) return store_bits(hn::DemoteTo(kF16, value), at);
    store_bits(type_ == DType::e4m3 ? narrow_fp8<3, 7>(value, kE4m3Max) : narrow_fp8<2, 15>(value, kE5m2Max), at);
  }

  // These two touch nothing from `end` on. Lanes past it read as zero.
  HWY_INLINE Vec load(int64_t index, int64_t end) const {
    return HWY_LIKELY(index + kLanes <= end) ? load(index) : load_tail(from(index), end - index);
  }
  HWY_INLINE void store(int64_t index, int64_t end, Vec value) const {
    HWY_LIKELY(index + kLanes <= end) ? store(index, value) : store_tail(from(index), end - index, value);
  }

  HWY_INLINE std::byte* data() const { return data_; }
  HWY_INLINE int64_t element_bytes() const { return size_; }

 private:
  static HWY_NOINLINE Vec load_tail(Array tail, int64_t count) {
    float padded[kLanes] = {};
    std::memcpy(padded, tail.data_, count * tail.size_);
    return Array(padded, tail.type_).load(0);
  }

  static HWY_NOINLINE void store_tail(Array tail, int64_t count, Vec value) {
    float padded[kLanes];
    Array(padded, tail.type_).store(0, value);
    std::memcpy(tail.data_, padded, count * tail.size_);
  }

  std::byte* data_;
  DType type_;
  int size_;
};

// Calls `use` with the type as a template argument, so that its Arrays need no branches.
template <class Use>
HWY_INLINE void with_type(DType type, Use use) {
  switch (type) {
    case DType::bf16: return use.template operator()<DType::bf16>();
    case DType::f16: return use.template operator()<DType::f16>();
    case DType::e4m3: return use.template operator()<DType::e4m3>();
    case DType::e5m2: return use.template operator()<DType::e5m2>();
    default: return use.template operator()<DType::f32>();
  }
}

// exp(x) for x <= 0. Unlike Highway's, it keeps a NaN and gives no subnormals, which are slow to multiply.
HWY_INLINE Vec exp_negative(Vec x) {
  // The sum's low bits are 127 + the integer n nearest to x / ln 2.
  const Vec rounder = splat(0x1.8p23F + 127);
  const Vec biased = hn::MulAdd(x, splat(1.44269504F), rounder);
  const Vec n = hn::Sub(biased, rounder);
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Vec r = hn::NegMulAdd(n, splat(1.42860682e-6F), hn::NegMulAdd(n, splat(0x1.62e4p-1F), x));
  Vec series = hn::MulAdd(splat(1.0F / 5040), r, splat(1.0F / 720));
  series = hn::MulAdd(series, r, splat(1.0F / 120));
  series = hn::MulAdd(series, r, splat(1.0F / 24));
  series = hn::MulAdd(series, r, splat(1.0F / 6));
  series = hn::MulAdd(series, r, splat(0.5F));
  series = hn::MulAdd(series, r, splat(1));
  series = hn::MulAdd(series, r, splat(1));
  const Vec power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(series, power));
}

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec decay = exp_negative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfNegativeThenElse(x, decay, splat(1)), hn::Add(decay, splat(1)));
}

HWY_INLINE Vec silu(Vec x) { return hn::Mul(x, sigmoid(x)); }

// Keeps a NaN, and its relative accuracy near zero.
HWY_INLINE Vec tanh(Vec x) {
  const Vec magnitude = hn::Abs(x);
  const Vec decay = exp_negative(hn::Mul(magnitude, splat(-2)));
  const Vec far = hn::CopySign(hn::Div(hn::Sub(splat(1), decay), hn::Add(splat(1), decay)), x);
  const Vec square = hn::Mul(x, x);
  Vec series = hn::MulAdd(splat(62.0F / 2835), square, splat(-17.0F / 315));
  series = hn::MulAdd(series, square, splat(2.0F / 15));
  series = hn::MulAdd(series, square, splat(-1.0F / 3));
  series = hn::MulAdd(series, square, splat(1));
  return hn::IfThenElse(hn::Lt(magnitude, splat(0.25F)), hn::Mul(series, x), far);
}

}  // namespace quire::cpu::QUIRE_ISA
