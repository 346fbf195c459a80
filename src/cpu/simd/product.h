#pragma once

#include "cpu/simd/tile.h"

// Rows of input times one panel of weights.
namespace quire::cpu::QUIRE_ISA {

static_assert(kScaleGroup <= kBlockInputs);

// Scales the sums of one group of inputs, and adds them to those of the groups before it.
HWY_INLINE void add_group(const PanelProduct& product, int64_t row, int64_t group, const float* group_sums,
                          float* sums) {
  const RowScales& row_scales = product.row_scales;
  const float* scales = product.scales + (product.block_scales ? group * kPanel : 0);
  const Vec row_scale = splat(row_scales.values[row * row_scales.row_stride + group * row_scales.group_stride]);
  for (int col = 0; col < kPanel; col += kLanes) {
    const Vec value = hn::Mul(hn::Mul(hn::Load(kF32, group_sums + col), row_scale), hn::LoadU(kF32, scales + col));
    hn::Store(group == 0 ? value : hn::Add(value, hn::Load(kF32, sums + col)), kF32, sums + col);
  }
}

inline void store_rows(const PanelProduct& product, int64_t row, int64_t end, const float* sums) {
  const float* bias = product.bias;
  const bool gated = product.gated;
  const int64_t count = lesser(gated ? kPanel / 2 : kPanel, product.out.cols - product.first_output);
  const int64_t stride = product.out.cols;
  Array out = Array(product.out, row).from(product.first_output);
  for (; row < end; ++row, out = out.from(stride)) {
    const auto sum = [&](int64_t col) {
      const Vec value = hn::Load(kF32, sums + row * kPanel + col);
      return bias ? hn::Add(value, hn::LoadU(kF32, bias + col)) : value;
    };
    for (int64_t col = 0; col < count; col += kLanes) {
      out.store(col, count, gated ? hn::Mul(silu(sum(col)), sum(col + kPanel / 2)) : sum(col));
    }
  }
}

// Takes the panel a block of lines at a time. Panels lie end to end, so the prefetch runs on into the next.
template <class Lines>
void multiply_blocks(const PanelProduct& product, Scratch& scratch) {
  constexpr int64_t kLineBytes = kPanel * Lines::kBytes;
  const int64_t rows = product.in.rows;
  const int64_t inputs_per_word = product.in.dtype == DType::f32 ? 1 : 2;
  const int64_t words = product.in.cols / inputs_per_word;
  const bool grouped = product.block_scales || product.row_scales.group_stride != 0;
  // A lone row that takes whole lines reads one stream, and prefetches just ahead of itself. Few rows take short
  // blocks, so that one and the next fit the nearest cache together.
  const bool stream = rows == 1 && kLoneRowVecs * kLanes == kPanel;
  const int64_t lines = stream ? kBlockInputs : (divide_up(rows, kTileRows) + 1) * 4096 / kLineBytes;
  const int64_t step = grouped ? kScaleGroup / inputs_per_word : lesser(kBlockInputs, lines * Lines::kDepth);

  float* sums = scratch.product.sums;
  float* group_sums = scratch.product.group_sums;
  for (int64_t block = 0, word = 0; word < words; ++block, word += step) {
    const std::byte* weights = product.panel + word / Lines::kDepth * kLineBytes;
    const Operands operands = {.left = static_cast<const float*>(product.in.data) + word,
                               .left_stride = words,
                               .right = weights,
                               .lines = lesser(step, words - word) / Lines::kDepth,
                               .sums = grouped ? group_sums : sums,
                               .cols = kPanel,
                               .add = !grouped && block > 0};
    const bool last = word + step >= words;
    const std::byte* next = weights + (stream ? 2048 : operands.lines * kLineBytes);
    multiply<Lines>(operands, 0, rows, next, scratch.product.weights, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end && (grouped || (last && product.scales)); ++row) {
        add_group(product, row, grouped ? block : 0, operands.sums + row * kPanel, sums + row * kPanel);
      }
      if (last) store_rows(product, first, end, sums);
    });
  }
}

inline void multiply_panel(const PanelProduct& product, Scratch& scratch) {
  with_lines(product.weight_type, product.in.dtype == DType::bf16,
             [&]<class Lines>(Lines) { multiply_blocks<Lines>(product, scratch); });
}

}  // namespace quire::cpu::QUIRE_ISA
