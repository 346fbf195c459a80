#pragma once

#include "cpu/simd/tile.h"

// Rows of input times one panel of weights.
namespace quire::cpu::QUIRE_ISA {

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

template <class Lines>
void sum_panel(const PanelProduct& product, Scratch& scratch) {
  const int64_t words = product.in.dtype == DType::f32 ? product.in.cols : product.in.cols / 2;
  const int64_t rows = product.in.rows;
  for (int64_t word = 0; word < words; word += kBlockInputs) {
    const std::byte* weights = product.panel + word / Lines::kDepth * kPanel * Lines::kBytes;
    Operands operands = {.left = static_cast<const float*>(product.in.data) + word,
                         .left_stride = words,
                         .right = weights,
                         .lines = lesser(kBlockInputs, words - word) / Lines::kDepth,
                         .sums = scratch.product.sums,
                         .cols = kPanel,
                         .add = word > 0};
    if constexpr (requires { typename Lines::Widened; }) {
      if (rows > int64_t{2} * kTileRows) {
        widen_block<Lines>(weights, operands.lines, scratch.product.weights);
        operands.right = scratch.product.weights;
        operands.lines *= Lines::kDepth;
        multiply<typename Lines::Widened>(operands, 0, rows);
        continue;
      }
    }
    multiply<Lines>(operands, 0, rows);
  }
}

inline void multiply_panel(const PanelProduct& product, Scratch& scratch) {
  switch (product.weight_type) {
    case DType::bf16: sum_panel<Bf16Lines>(product, scratch); break;
    case DType::f16: sum_panel<F16Lines>(product, scratch); break;
    case DType::e4m3: sum_panel<E4m3Lines>(product, scratch); break;
    default: sum_panel<F32Lines>(product, scratch);
  }

  const int64_t first = product.first_output;
  const int64_t count = lesser(kPanel, product.out.cols - first);
  for (int64_t row = 0; row < product.in.rows; ++row) {
    const Array out = Array(product.out, row).from(first);
    for (int64_t col = 0; col < count; col += kLanes) {
      Vec value = hn::Load(kF32, scratch.product.sums + row * kPanel + col);
      if (product.scales) {
        value = hn::Mul(hn::Mul(value, splat(product.row_scales[row])), hn::LoadU(kF32, product.scales + first + col));
      }
      if (product.bias) value = hn::Add(value, hn::LoadU(kF32, product.bias + first + col));
      out.store(col, count, value);
    }
  }
}

}  // namespace quire::cpu::QUIRE_ISA
