#pragma once

#include "cpu/simd/tile.h"

// Rows of input times one panel of weights.
namespace quire::cpu::QUIRE_ISA {

static_assert(kScaleGroup <= kBlockInputs);

HWY_INLINE int64_t inputs_per_word(const PanelProduct& product) { return product.in.dtype == DType::f32 ? 1 : 2; }

// Decodes a block of weights once, for many tiles of rows to share.
template <class Lines>
void widen_block(const std::byte* from, int64_t lines, float* to) {
  for (int64_t line = 0; line < lines; ++line, from += kPanel * Lines::kBytes) {
    for (int word = 0; word < Lines::kDepth; ++word, to += kPanel) {
      for (int col = 0; col < kPanel; col += kLanes) {
        hn::Store(Lines::load(from + col * Lines::kBytes, word), kF32, to + col);
      }
    }
  }
}

// Multiplies `count` words of each row, from `word` on, by their weights. `count` is at most kBlockInputs.
template <class Lines>
void sum_block(const PanelProduct& product, int64_t word, int64_t count, float* sums, bool add, Scratch& scratch) {
  const int64_t rows = product.in.rows;
  const std::byte* weights = product.panel + word / Lines::kDepth * kPanel * Lines::kBytes;
  Operands operands = {.left = static_cast<const float*>(product.in.data) + word,
                       .left_stride = product.in.cols / inputs_per_word(product),
                       .right = weights,
                       .lines = count / Lines::kDepth,
                       .sums = sums,
                       .cols = kPanel,
                       .add = add};
  if constexpr (requires { typename Lines::Widened; }) {
    if (rows > int64_t{2} * kTileRows) {
      widen_block<Lines>(weights, operands.lines, scratch.product.weights);
      operands.right = scratch.product.weights;
      operands.lines *= Lines::kDepth;
      return multiply<typename Lines::Widened>(operands, 0, rows);
    }
  }
  multiply<Lines>(operands, 0, rows);
}

// Scales the sums of one group of inputs, and adds them to those of the groups before it.
inline void add_group(const PanelProduct& product, int64_t group, const float* group_sums, float* sums) {
  const RowScales& row_scales = product.row_scales;
  const float* scales = product.scales + (product.block_scales ? group * kPanel : 0);
  for (int64_t row = 0; row < product.in.rows; ++row, group_sums += kPanel, sums += kPanel) {
    const Vec row_scale = splat(row_scales.values[row * row_scales.row_stride + group * row_scales.group_stride]);
    for (int col = 0; col < kPanel; col += kLanes) {
      const Vec value = hn::Mul(hn::Mul(hn::Load(kF32, group_sums + col), row_scale), hn::LoadU(kF32, scales + col));
      hn::Store(group == 0 ? value : hn::Add(value, hn::Load(kF32, sums + col)), kF32, sums + col);
    }
  }
}

// Leaves the scaled product in the scratch's `sums`.
template <class Lines>
void sum_panel(const PanelProduct& product, Scratch& scratch) {
  const int64_t words = product.in.cols / inputs_per_word(product);
  float* sums = scratch.product.sums;
  if (product.block_scales || product.row_scales.group_stride != 0) {
    const int64_t step = kScaleGroup / inputs_per_word(product);
    for (int64_t group = 0, word = 0; word < words; ++group, word += step) {
      sum_block<Lines>(product, word, lesser(step, words - word), scratch.product.group_sums, false, scratch);
      add_group(product, group, scratch.product.group_sums, sums);
    }
    return;
  }
  for (int64_t word = 0; word < words; word += kBlockInputs) {
    sum_block<Lines>(product, word, lesser(kBlockInputs, words - word), sums, word > 0, scratch);
  }
  if (product.scales) add_group(product, 0, sums, sums);
}

inline void sum_any_panel(const PanelProduct& product, Scratch& scratch) {
#ifdef __AVX512BF16__
  if (product.in.dtype == DType::bf16) {
    return (product.weight_type == DType::bf16 ? sum_panel<Bf16DotLines> : sum_panel<E4m3DotLines>)(product, scratch);
  }
#endif
  switch (product.weight_type) {
    case DType::bf16: return sum_panel<Bf16Lines>(product, scratch);
    case DType::f16: return sum_panel<F16Lines>(product, scratch);
    case DType::e4m3: return sum_panel<E4m3Lines>(product, scratch);
    default: return sum_panel<F32Lines>(product, scratch);
  }
}

inline void multiply_panel(const PanelProduct& product, Scratch& scratch) {
  sum_any_panel(product, scratch);
  const int64_t first = product.first_output;
  const int64_t count = lesser(kPanel, product.out.cols - first);
  for (int64_t row = 0; row < product.in.rows; ++row) {
    const Array out = Array(product.out, row).from(first);
    for (int64_t col = 0; col < count; col += kLanes) {
      Vec value = hn::Load(kF32, scratch.product.sums + row * kPanel + col);
      if (product.bias) value = hn::Add(value, hn::LoadU(kF32, product.bias + first + col));
      out.store(col, count, value);
    }
  }
}

}  // namespace quire::cpu::QUIRE_ISA
