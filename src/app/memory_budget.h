#pragma once

#include <cstdint>
#include <span>

#include "app/model_options.h"
#include "backend/memory.h"
#include "step/cache_spec.h"

namespace quire {

// The state of the device once all but the cache and the graphs is in place.
struct MemoryFacts {
  bool gpu = false;
  MemoryUse use;
  int64_t weights = 0;  // of use.allocated
  int64_t graphs = 0;
  int64_t block_bytes = 0;
  std::span<const CacheSpec> groups;
  int step_tokens = 0;
  int model_len = 0;
  int model_limit = 0;  // the longest context that the model can take
};

struct CacheSize {
  int blocks = 0;
  int model_len = 0;  // shortened if the options ask for the longest that fits
};

// Sizes the cache and logs the budget. If one context does not fit, throws Error with the budget and the longest that
// does.
CacheSize size_cache(const MemoryFacts& facts, const ModelOptions& options);

}  // namespace quire
