#pragma once

#include "cpu/simd/product.h"

// Products of 4-bit codes with inputs in digits. Bytes are multiplied four to a lane, and a run's sums are exact, so
// they are the same for any tile.
namespace quire::cpu::QUIRE_ISA {

inline constexpr int kDigitTileRows = 4;

// A lane's sums of codes times one digit: an int32 with VNNI, otherwise two int16. The asm statements keep each sum
// in one register; without them GCC 12 copies and spills the sums.
#ifdef __AVX512VNNI__
HWY_INLINE Ints add_products(Ints codes, Ints digits, Ints sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes.raw), "v"(digits.raw));
  return sums;
}

HWY_INLINE Ints weigh_digit(Ints sums, int place) { return hn::ShiftLeftSame(sums, place * kDigitBits); }
#else
static_assert(kScaleGroup / 2 * 15 << (kDigitBits - 1) <= INT16_MAX);

HWY_INLINE Ints add_products(Ints codes, Ints digits, Ints sums) {
  const auto products = hn::SatWidenMulPairwiseAdd(kI16Pairs, hn::BitCast(hn::Repartition<uint8_t, Floats>(), codes),
                                                   hn::BitCast(hn::Repartition<int8_t, Floats>(), digits));
  sums = hn::BitCast(kI32, hn::Add(hn::BitCast(kI16Pairs, sums), products));
#if HWY_ARCH_X86
  asm("" : "+v"(sums.raw));
#endif
  return sums;
}

HWY_INLINE Ints weigh_digit(Ints sums, int place) {
  const auto weight = hn::Set(kI16Pairs, static_cast<int16_t>(1 << (place * kDigitBits)));
  return hn::WidenMulPairwiseAdd(kI32, hn::BitCast(kI16Pairs, sums), weight);
}
#endif

// Adds one run's share to the `sums` of kRows rows from `row`, in kVecs vectors of columns from `col`.
template <int kRows, int kVecs>
HWY_INLINE void add_digit_run(const PanelProduct& product, int64_t row, int64_t col, int64_t run, float* sums) {
  constexpr int64_t kPrefetchBytes = 4096;
  constexpr int64_t kLineWords = int64_t{2} * kDigits;  // of a row, that a line of codes meets
  constexpr int64_t kLineBytes = int64_t{4} * kPanel;
  const IntegerPanel& panel = product.integers;
  const int64_t stride = product.in.cols;
  const int64_t first = run * (panel.run_size / 8);  // in lines
  const auto* left = static_cast<const int32_t*>(product.in.data) + row * stride + first * kLineWords;
  const std::byte* right = product.panel + first * kLineBytes + col * 4;

  Ints exact[kRows * kDigits][kVecs];
#pragma GCC unroll 12
  for (auto& digit_sums : exact) {
#pragma GCC unroll 4
    for (Ints& sum : digit_sums) sum = hn::Zero(kI32);
  }
  const int64_t lines = lesser(panel.run_size / 8, stride / kLineWords - first);
  for (int64_t line = lines; line > 0; --line, right += kLineBytes) {
#pragma GCC unroll 4
    for (int byte = 0; byte < kVecs * kLanes * 4; byte += 64) __builtin_prefetch(right + kPrefetchBytes + byte);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half, left += kDigits) {
      Ints codes[kVecs];
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVecs; ++v) {
        const Ints words = load_bits(kI32, right + v * kLanes * 4);
        codes[v] = hn::And(half == 0 ? words : hn::ShiftRight<4>(words), hn::Set(kI32, 0x0f0f0f0f));
      }
#pragma GCC unroll 12
      for (int d = 0; d < kRows * kDigits; ++d) {
        int32_t digits;
        std::memcpy(&digits, left + d / kDigits * stride + d % kDigits, sizeof digits);
#pragma GCC unroll 4
        for (int v = 0; v < kVecs; ++v) exact[d][v] = add_products(codes[v], hn::Set(kI32, digits), exact[d][v]);
      }
    }
  }

  const int64_t group = panel.grouped ? run : 0;
#pragma GCC unroll 4
  for (int v = 0; v < kVecs; ++v, col += kLanes) {
    const Vec scale = Array(panel.scales, panel.scale_type).load(group * kPanel + col);
    Ints zero = hn::Set(kI32, 8);
    if (panel.zeros) zero = hn::Add(zero, hn::PromoteTo(kI32, hn::LoadU(kI8, panel.zeros + group * kPanel + col)));
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      Ints whole = weigh_digit(exact[r * kDigits][v], 0);
#pragma GCC unroll 2
      for (int d = 1; d < kDigits; ++d) whole = hn::Add(whole, weigh_digit(exact[r * kDigits + d][v], d));
      const InputRun input = panel.input_runs[(row + r) * panel.runs + run];
      const Vec value = hn::NegMulAdd(hn::ConvertTo(kF32, zero), splat(input.sum), hn::ConvertTo(kF32, whole));
      float* sum = sums + (row + r) * kPanel + col;
      hn::Store(hn::MulAdd(hn::Mul(value, splat(input.scale)), scale, hn::Load(kF32, sum)), kF32, sum);
    }
  }
}

// Up to kRows rows from `row`, times the whole panel.
template <int kRows = kDigitTileRows>
HWY_NOINLINE void multiply_digit_rows(const PanelProduct product, int64_t row, float* sums) {
  if constexpr (kRows > 1) {
    if (product.in.rows - row < kRows) return multiply_digit_rows<kRows - 1>(product, row, sums);
  }
  constexpr int kVecs = kRows > kDigitTileRows / 2 ? kTileVecs / 2 : kTileVecs;
  std::memset(sums + row * kPanel, 0, sizeof(float[kRows][kPanel]));
  for (int64_t run = 0; run < product.integers.runs; ++run) {
    for (int col = 0; col < kPanel; col += kVecs * kLanes) add_digit_run<kRows, kVecs>(product, row, col, run, sums);
  }
  store_rows(product, row, row + kRows, sums);
}

inline void multiply_digits(const PanelProduct& product, Scratch& scratch) {
  for (int64_t row = 0; row < product.in.rows; row += kDigitTileRows) {
    multiply_digit_rows(product, row, scratch.product.sums);
  }
}

}  // namespace quire::cpu::QUIRE_ISA
