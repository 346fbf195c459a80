#pragma once

#include "cpu/simd/product.h"

// Products with integer weights. Codes are widened in registers, and each run's sums are then corrected for the zero
// point and scaled.
namespace quire::cpu::QUIRE_ISA {

inline constexpr hn::Rebind<int32_t, Floats> kI32;
inline constexpr hn::Repartition<int16_t, Floats> kI16Pairs;

// For float32 and float16 inputs, whose bits an int16 would not hold.
template <int kBits>
struct FloatCodeLines : F32Lines {
  using Widened = F32Lines;
  static constexpr int64_t kDepth = 32 / kBits;
  static HWY_INLINE Vec load(const std::byte* line, int input) {
    const auto codes = hn::ShiftLeftSame(load_bits(kI32, line), 32 - kBits - code_place(kBits, input));
    return hn::ConvertTo(kF32, hn::ShiftRight<32 - kBits>(codes));
  }
  static HWY_INLINE Vec to_floats(Vec sums) { return sums; }
};

// Here a word, and a lane, is a pair of int16, and the sums are int32. A run's cannot overflow.
struct PairLines : F32Lines {
  static HWY_INLINE Vec mul_add(Vec left, Vec right, Vec sum) {
    const auto products = hn::WidenMulPairwiseAdd(kI32, hn::BitCast(kI16Pairs, left), hn::BitCast(kI16Pairs, right));
    return hn::BitCast(kF32, hn::Add(hn::BitCast(kI32, sum), products));
  }
};

template <int kBits>
struct PairCodeLines : PairLines {
  using Widened = PairLines;
  static constexpr int64_t kDepth = 16 / kBits;
  static HWY_INLINE Vec load(const std::byte* line, int pair) {
    const auto codes = hn::ShiftLeftSame(load_bits(kI16Pairs, line), 16 - kBits - pair * kBits);
    return hn::BitCast(kF32, hn::ShiftRight<16 - kBits>(codes));
  }
  static HWY_INLINE Vec to_floats(Vec sums) { return hn::ConvertTo(kF32, hn::BitCast(kI32, sums)); }
};

// Corrects and scales the sums of one run in some rows, and adds them to those of the runs before it.
template <class Lines>
HWY_INLINE void add_run(const IntegerPanel& panel, int64_t run, int64_t first, int64_t end, Scratch& scratch) {
  const int64_t group = panel.grouped ? run : 0;
  const Array scales = Array(panel.scales, panel.scale_type).from(group * kPanel);
  const int8_t* zeros = panel.zeros ? panel.zeros + group * kPanel : nullptr;
  const InputRun* runs = panel.input_runs + run;
  const int64_t stride = panel.runs;
  for (int col = 0; col < kPanel; col += kLanes) {
    const Vec scale = scales.load(col);
    const Vec zero =
        zeros ? hn::ConvertTo(kF32, hn::PromoteTo(kI32, hn::LoadU(hn::Rebind<int8_t, Floats>(), zeros + col)))
              : hn::Zero(kF32);
    for (int64_t row = first; row < end; ++row) {
      const InputRun input = runs[row * stride];
      float* sum = scratch.product.sums + row * kPanel + col;
      Vec value = Lines::to_floats(hn::Load(kF32, scratch.product.group_sums + row * kPanel + col));
      if (zeros) value = hn::NegMulAdd(zero, splat(input.sum), value);
      value = hn::Mul(value, splat(input.scale));
      hn::Store(hn::MulAdd(value, scale, run == 0 ? hn::Zero(kF32) : hn::Load(kF32, sum)), kF32, sum);
    }
  }
}

template <class Lines>
void multiply_runs(const PanelProduct& product, Scratch& scratch) {
  constexpr int64_t kLineBytes = kPanel * Lines::kBytes;
  const IntegerPanel& panel = product.integers;
  const int64_t words = product.in.cols;
  const int64_t step = panel.run_size / (product.in.dtype == DType::f32 ? 1 : 2);
  for (int64_t run = 0, word = 0; word < words; ++run, word += step) {
    const std::byte* weights = product.panel + word / Lines::kDepth * kLineBytes;
    const Operands operands = {.left = static_cast<const float*>(product.in.data) + word,
                               .left_stride = words,
                               .right = weights,
                               .lines = lesser(step, words - word) / Lines::kDepth,
                               .sums = scratch.product.group_sums,
                               .cols = kPanel,
                               .add = false};
    const std::byte* next = weights + greater(4096, operands.lines * kLineBytes);
    multiply<Lines>(operands, 0, product.in.rows, next, scratch.product.weights, [&](int64_t first, int64_t end) {
      add_run<Lines>(panel, run, first, end, scratch);
      if (word + step >= words) store_rows(product, first, end, scratch.product.sums);
    });
  }
}

inline void multiply_integers(const PanelProduct& product, Scratch& scratch) {
  const bool nibbles = product.integers.bits == 4;
  if (product.in.dtype == DType::f32) {
    return (nibbles ? multiply_runs<FloatCodeLines<4>> : multiply_runs<FloatCodeLines<8>>)(product, scratch);
  }
  (nibbles ? multiply_runs<PairCodeLines<4>> : multiply_runs<PairCodeLines<8>>)(product, scratch);
}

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

// Likewise. The scale is the power of two that gives the largest value 15 bits, or NaN if that is not finite.
inline InputRun store_int16(const float* values, int64_t count, std::byte* to) {
  auto largest = hn::Zero(kI32);
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(hn::LoadU(kF32, values + i))));
  }
  const int exponent = hn::ReduceMax(kI32, largest) >> 23;
  const auto power = hn::Set(kI32, static_cast<int>(greater(exponent - 14, 1)) << 23);
  const Vec inverse = hn::BitCast(kF32, hn::Sub(hn::Set(kI32, 254 << 23), power));
  int16_t whole[kScaleGroup];
  auto sum = hn::Zero(kI32);
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto narrow = hn::DemoteTo(kI16, hn::NearestInt(hn::Mul(hn::LoadU(kF32, values + i), inverse)));
    hn::StoreU(narrow, kI16, whole + i);
    sum = hn::Add(sum, hn::PromoteTo(kI32, narrow));
  }
  std::memcpy(to, whole, count * sizeof(int16_t));
  return {.scale = exponent == 255 ? __builtin_nanf("") : hn::GetLane(hn::BitCast(kF32, power)),
          .sum = static_cast<float>(hn::ReduceSum(kI32, sum))};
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

  auto* const out = static_cast<std::byte*>(row.out.data);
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
    *run = row.out.dtype == DType::f32 ? store_floats(values, size, out + first * sizeof(float))
                                       : store_int16(values, size, out + first * sizeof(int16_t));
    run->scale *= rounding.scale;
  }
}

}  // namespace quire::cpu::QUIRE_ISA
