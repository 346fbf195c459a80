#pragma once

#include "cpu/simd/digits.h"
#include "cpu/simd/product.h"

// Products with integer weights. Codes are widened in registers, and each run's sums are then corrected for the zero
// point and scaled.
namespace quire::cpu::QUIRE_ISA {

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
    const auto inputs = hn::BitCast(kI16Pairs, left);
    const auto codes = hn::BitCast(kI16Pairs, right);
#ifdef __AVX512VNNI__
    return hn::BitCast(kF32, Ints{_mm512_dpwssd_epi32(hn::BitCast(kI32, sum).raw, codes.raw, inputs.raw)});
#else
    return hn::BitCast(kF32, hn::Add(hn::BitCast(kI32, sum), hn::WidenMulPairwiseAdd(kI32, inputs, codes)));
#endif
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
    const Vec zero = zeros ? hn::ConvertTo(kF32, hn::PromoteTo(kI32, hn::LoadU(kI8, zeros + col))) : hn::Zero(kF32);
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
  const int64_t step = panel.run_size / (panel.form == InputForm::pairs ? 2 : 1);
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
  if (product.integers.form == InputForm::digits) return multiply_digits(product, scratch);
  const bool nibbles = product.integers.bits == 4;
  if (product.integers.form == InputForm::floats) {
    return (nibbles ? multiply_runs<FloatCodeLines<4>> : multiply_runs<FloatCodeLines<8>>)(product, scratch);
  }
  (nibbles ? multiply_runs<PairCodeLines<4>> : multiply_runs<PairCodeLines<8>>)(product, scratch);
}

}  // namespace quire::cpu::QUIRE_ISA
