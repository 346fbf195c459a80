#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "backend/batch.h"
#include "layers/loader.h"

// Which of a layer's keys and queries can be in FP8, and with what scales. It follows from small stored tensors alone,
// so it is known without running the model. docs/kv-cache.md has the reasons and the measurements.
namespace quire {

inline bool uses_fp8(const AttentionDesc& layer) { return is_fp8(layer.cache_dtype) || layer.fp8_queries; }

// Key offsets follow the rotation's mean over this many positions.
inline int offset_positions(int max_positions) { return std::min(max_positions, 8192); }

// The last weights that queries or keys meet before they are rotated: one of these, or neither.
struct HeadWeights {
  std::vector<float> norm;  // [head_size]
  std::vector<float> bias;  // [heads, head_size]
};

struct AttentionFacts {
  KvScales stored;
  HeadWeights queries;
  HeadWeights keys;
  std::span<const float> frequencies;
  int max_positions = 0;    // the model's own, whatever the flags say
  bool key_offsets = true;  // whether an FP8 cache may have them
};

struct AttentionFormat {
  AttentionDesc layer;
  CacheLayer scales;        // without its pages
  std::string description;  // for the log
};

AttentionFormat choose_attention_format(const AttentionDesc& wanted, const AttentionFacts& facts);

}  // namespace quire
