#pragma once

#include <cstdint>
#include <vector>

#include "backend/ops.h"
#include "cpu/kernels.h"

namespace quire::cpu {

// `Backend::sample` for one row of logits. `spare` is the caller's to keep: it grows once, to the vocabulary's size.
void sample_row(const Kernels& kernels, const SampleArgs& args, int64_t index, std::vector<float>& spare);

// `Backend::score` for one row of logits.
void score_row(const Kernels& kernels, const ScoreArgs& args, int64_t index);

}  // namespace quire::cpu
