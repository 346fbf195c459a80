#pragma once

#include "cpu/simd/vector.h"

// Brings a row of input into the form in which it meets integer weights.
namespace quire::cpu::QUIRE_ISA {

// The same comparisons on every instruction set, whose own Min and Max differ about a NaN. These keep one in `value`.
HWY_INLINE Vec at_least(Vec value, Vec bound) { return hn::IfThenElse(hn::Lt(value, bound), bound, value); }
HWY_INLINE Vec at_most(Vec value, Vec bound) { return hn::IfThenElse(hn::Gt(value, bound), bound, value); }

inline Int8Input fit_int8(Array in, int64_t count, Int8Input rounding) {
  if (rounding.kind == Int8Input::fixed) return rounding;
  Vec lows = hn::Zero(kF32);
  Vec highs = hn::Zero(kF32);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = in.load(i, count);
    lows = at_most(lows, value);
    highs = at_least(highs, value);
  }
  const float low = hn::ReduceMin(kF32, lows);
  const float high = hn::ReduceMax(kF32, highs);
  const bool range = rounding.kind == Int8Input::token_range;
  const float span = range ? high - low : (high > -low ? high : -low);
  rounding.scale = (span > kMinAmax ? span : kMinAmax) / (range ? 255.0F : 127.0F);
  rounding.zero = range ? hn::GetLane(hn::NearestInt(splat(-128 - low / rounding.scale))) : 0;
  return rounding;
}

// `values` are padded with zeros to whole vectors.
inline InputRun store_floats(const float* values, int64_t count, std::byte* to) {
  Vec sum = hn::Zero(kF32);
  for (int64_t i = 0; i < count; i += kLanes) sum = hn::Add(sum, hn::LoadU(kF32, values + i));
  std::memcpy(to, values, count * sizeof(float));
  return {.scale = 1, .sum = hn::ReduceSum(kF32, sum)};
}

// Likewise. Rounds them to multiples of the power of two that gives the largest `kBits` bits. `store` takes a vector of
// these integers with its index, and returns what it kept. The scale is NaN if a value is not finite.
template <int kBits, class Store>
HWY_INLINE InputRun round_run(const float* values, int64_t count, Store store) {
  auto largest = hn::Zero(kI32);
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(hn::LoadU(kF32, values + i))));
  }
  const int exponent = hn::ReduceMax(kI32, largest) >> 23;
  const auto power = hn::Set(kI32, static_cast<int>(greater(exponent + 1 - kBits, 1)) << 23);
  const Vec inverse = hn::BitCast(kF32, hn::Sub(hn::Set(kI32, 254 << 23), power));
  auto sum = hn::Zero(kI32);
  for (int64_t i = 0; i < count; i += kLanes) {
    sum = hn::Add(sum, store(hn::NearestInt(hn::Mul(hn::LoadU(kF32, values + i), inverse)), i));
  }
  return {.scale = exponent == 255 ? __builtin_nanf("") : hn::GetLane(hn::BitCast(kF32, power)),
          .sum = static_cast<float>(hn::ReduceSum(kI32, sum))};
}

inline InputRun store_pairs(const float* values, int64_t count, std::byte* to) {
  int16_t whole[kScaleGroup];
  const InputRun run = round_run<15>(values, count, [&](Ints number, int64_t index) {
    const auto narrow = hn::DemoteTo(kI16, number);
    hn::StoreU(narrow, kI16, whole + index);
    return hn::PromoteTo(kI32, narrow);
  });
  std::memcpy(to, whole, count * sizeof(int16_t));
  return run;
}

// Each digit is at most half the base in size.
inline InputRun store_digits(const float* values, int64_t count, std::byte* to) {
  int8_t digits[kDigits][kScaleGroup];
  const InputRun run = round_run<kDigits * kDigitBits - 1>(values, count, [&](Ints number, int64_t index) {
    Ints rest = number;
    for (int place = 0; place < kDigits - 1; ++place) {
      const Ints higher = hn::ShiftRight<kDigitBits>(hn::Add(rest, hn::Set(kI32, 1 << (kDigitBits - 1))));
      hn::StoreU(hn::DemoteTo(kI8, hn::Sub(rest, hn::ShiftLeft<kDigitBits>(higher))), kI8, digits[place] + index);
      rest = higher;
    }
    hn::StoreU(hn::DemoteTo(kI8, rest), kI8, digits[kDigits - 1] + index);
    return number;
  });
  for (int64_t i = 0; i < count; i += 4) {
    for (int place = 0; place < kDigits; ++place, to += 4) std::memcpy(to, digits[place] + i, 4);
  }
  return run;
}

inline void prepare_row(const IntegerRow& row) {
  const int64_t count = row.in.cols;
  const Array in(row.in, 0);
  const bool rounds = row.rounding.kind != Int8Input::none;
  const Int8Input rounding = rounds ? fit_int8(in, count, row.rounding) : Int8Input{Int8Input::none, 1, 0};
  const auto zero = static_cast<float>(rounding.zero);
  const auto gather = [&]<class Element>(Element, int64_t first) {
    std::byte picked[kLanes * sizeof(float)] = {};
    for (int64_t i = 0; i < lesser(kLanes, count - first); ++i) {
      std::memcpy(picked + i * sizeof(Element), in.from(row.order[first + i]).data(), sizeof(Element));
    }
    return Array(picked, row.in.dtype).load(0);
  };

  auto* const out = static_cast<std::byte*>(row.out);
  InputRun* run = row.runs;
  for (int64_t first = 0; first < count; first += row.run_size, ++run) {
    const int64_t size = lesser(row.run_size, count - first);
    float values[kScaleGroup];
    for (int64_t i = first; i < first + size; i += kLanes) {
      Vec value = !row.order ? in.load(i, count) : in.element_bytes() == 2 ? gather(uint16_t{}, i) : gather(0.0F, i);
      if (rounds) {
        value = hn::Round(hn::Div(value, splat(rounding.scale)));
        value = at_most(at_least(value, splat(-128 - zero)), splat(127 - zero));
      }
      hn::StoreU(value, kF32, values + (i - first));
    }
    switch (row.form) {
      case InputForm::floats: *run = store_floats(values, size, out + first * sizeof(float)); break;
      case InputForm::pairs: *run = store_pairs(values, size, out + first * sizeof(int16_t)); break;
      case InputForm::digits: *run = store_digits(values, size, out + first * kDigits); break;
    }
    run->scale *= rounding.scale;
  }
}

}  // namespace quire::cpu::QUIRE_ISA
