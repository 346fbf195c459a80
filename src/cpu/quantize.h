#pragma once

#include <algorithm>

#include "base/math.h"
#include "cpu/kernels.h"

namespace quire::cpu {

// Writes the one row of `in` to a row of `out`, in its FP8 format.
inline void quantize_row(const Kernels& kernels, const Tensor& in, const Activation& out, int64_t row) {
  const int64_t run = out.format.kind == ActFormat::fp8_group ? kScaleGroup : in.cols;
  auto* to = out.values.slice(row, 1).as<std::byte>();
  for (int64_t first = 0; first < in.cols; first += run) {
    const float scale = kernels.quantize(in.as<std::byte>() + first * size_of(in.dtype), in.dtype, out.format,
                                         to + first, std::min(run, in.cols - first));
    if (out.format.kind != ActFormat::fp8_static) out.scales[row * ceil_div(in.cols, run) + first / run] = scale;
  }
}

}  // namespace quire::cpu
