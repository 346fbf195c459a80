#pragma once

#include "cpu/simd/product.h"

// Products with integer weights. Codes become floating point in registers, which is exact, and each group's sums are
// then corrected for its zero point and scaled.
namespace quire::cpu::QUIRE_ISA {

inline constexpr hn::Rebind<int32_t, Floats> kI32;

template <int kBits>
struct IntegerLines : F32Lines {
  using Widened = F32Lines;
  static constexpr int64_t kDepth = 32 / kBits;
  static HWY_INLINE Vec load(const std::byte* line, int input) {
    const auto codes = load_bits(kI32, line);
    const int place = code_place(kBits, input);
#ifdef __AVX512F__
    if constexpr (kBits == 4) {
      alignas(64) static constexpr float kValues[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
      return hn::TableLookupLanes(hn::Load(kF32, kValues), hn::Indices512<float>{hn::ShiftRightSame(codes, place).raw});
    }
#endif
    return hn::ConvertTo(kF32, hn::ShiftRight<32 - kBits>(hn::ShiftLeftSame(codes, 32 - kBits - place)));
  }
};

#ifdef __AVX512BF16__
template <int kBits>
struct IntegerDotLines : Bf16DotLines {
  using Widened = Bf16DotLines;
  static constexpr int64_t kDepth = 16 / kBits;
  static HWY_INLINE Vec load(const std::byte* line, int pair) {
    if constexpr (kBits == 4) {
      // The lookup goes by five bits, of which the last is the next code's.
      static constexpr uint16_t kValues[16] = {0,      0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0,
                                               0xc100, 0xc0e0, 0xc0c0, 0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80};
      const hn::Repartition<uint16_t, Floats> tag;
      const auto half = hn::LoadU(hn::Half<decltype(tag)>(), kValues);
      const auto codes = hn::ShiftRightSame(load_bits(tag, line), 4 * pair);
      return hn::BitCast(kF32, decltype(codes){_mm512_permutexvar_epi16(codes.raw, hn::Combine(tag, half, half).raw)});
    } else {
      const auto bits = [&](int input) { return hn::BitCast(kU32, IntegerLines<kBits>::load(line, input)); };
      return hn::BitCast(kF32, hn::Or(hn::ShiftRight<16>(bits(2 * pair)), bits(2 * pair + 1)));
    }
  }
};
#endif

// Corrects and scales a row's sums of one group, and adds them to those of the groups before it.
HWY_INLINE void add_integer_group(const PanelProduct& product, int64_t row, int64_t group, const float* group_sums,
                                  float* sums) {
  const IntegerPanel& panel = product.integers;
  const Array scales = Array(panel.scales, panel.scale_type).from(group * kPanel);
  const int8_t* zeros = panel.zeros;
  const float* row_scales = product.row_scales.values;
  const Vec input_sum = splat(zeros ? panel.input_sums[row * panel.groups + group] : 0);
  for (int col = 0; col < kPanel; col += kLanes) {
    Vec value = hn::Load(kF32, group_sums + col);
    if (zeros) {
      const auto zero = hn::PromoteTo(kI32, hn::LoadU(hn::Rebind<int8_t, Floats>(), zeros + group * kPanel + col));
      value = hn::NegMulAdd(hn::ConvertTo(kF32, zero), input_sum, value);
    }
    if (row_scales) value = hn::Mul(value, splat(row_scales[row]));
    hn::Store(hn::MulAdd(value, scales.load(col), group == 0 ? hn::Zero(kF32) : hn::Load(kF32, sums + col)), kF32,
              sums + col);
  }
}

// Takes the panel a group at a time, and a whole channel in blocks of kScaleGroup inputs.
template <class Lines>
void multiply_groups(const PanelProduct& product, Scratch& scratch) {
  constexpr int64_t kLineBytes = kPanel * Lines::kBytes;
  const int64_t rows = product.in.rows;
  const int64_t inputs_per_word = product.in.dtype == DType::f32 ? 1 : 2;
  const int64_t words = product.in.cols / inputs_per_word;
  const bool grouped = product.integers.groups > 1;
  const int64_t step = (grouped ? product.integers.group_size : kScaleGroup) / inputs_per_word;

  float* sums = scratch.product.sums;
  float* group_sums = scratch.product.group_sums;
  for (int64_t block = 0, word = 0; word < words; ++block, word += step) {
    const std::byte* weights = product.panel + word / Lines::kDepth * kLineBytes;
    const Operands operands = {.left = static_cast<const float*>(product.in.data) + word,
                               .left_stride = words,
                               .right = weights,
                               .lines = lesser(step, words - word) / Lines::kDepth,
                               .sums = group_sums,
                               .cols = kPanel,
                               .add = !grouped && block > 0};
    const bool last = word + step >= words;
    const std::byte* next = weights + greater(4096, operands.lines * kLineBytes);
    multiply<Lines>(operands, 0, rows, next, scratch.product.weights, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end && (grouped || last); ++row) {
        add_integer_group(product, row, grouped ? block : 0, group_sums + row * kPanel, sums + row * kPanel);
      }
      if (last) store_rows(product, first, end, sums);
    });
  }
}

inline void multiply_integers(const PanelProduct& product, Scratch& scratch) {
  const bool nibbles = product.integers.bits == 4;
#ifdef __AVX512BF16__
  if (product.in.dtype == DType::bf16) {
    return (nibbles ? multiply_groups<IntegerDotLines<4>> : multiply_groups<IntegerDotLines<8>>)(product, scratch);
  }
#endif
  (nibbles ? multiply_groups<IntegerLines<4>> : multiply_groups<IntegerLines<8>>)(product, scratch);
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

inline float prepare_row(const IntegerRow& row) {
  const int64_t count = row.in.cols;
  const Array in(row.in, 0);
  const Array out(row.out, 0);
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

  for (int64_t group = 0, first = 0; first < count; ++group, first += row.group_size) {
    Vec sum = hn::Zero(kF32);
    for (int64_t i = first; i < lesser(count, first + row.group_size); i += kLanes) {
      Vec value = !row.order ? in.load(i, count) : in.element_bytes() == 2 ? gather(uint16_t{}, i) : gather(0.0F, i);
      if (rounds) {
        value = hn::Round(hn::Div(value, splat(rounding.scale)));
        value = at_most(at_least(value, splat(-128 - zero)), splat(127 - zero));
      }
      out.store(i, count, value);
      sum = hn::Add(sum, value);
    }
    row.sums[group] = hn::ReduceSum(kF32, sum);
  }
  return rounding.scale;
}

}  // namespace quire::cpu::QUIRE_ISA
