#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/ops.h"

namespace quire::cpu {

inline std::span<const int32_t> entries(const RowRules& rules, RowRules::List list) {
  return std::span(rules.words).subspan(list.begin, list.count);
}

// `Backend::adjust_logits` for one row of logits. `counts` is the caller's to keep: it grows once, to the vocabulary's
// size, and is all zeros between calls.
void adjust_row(const AdjustLogitsArgs& args, int64_t index, std::vector<int32_t>& counts);

}  // namespace quire::cpu
