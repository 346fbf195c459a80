#pragma once

#include <string>
#include <vector>

#include "selftest/attention_data.h"

// Which cases the attention matrix runs. Each runs on every tier.
namespace quire::test {

struct Variant {
  ActFormat output;
  bool graph = false;
};

// The cases that share a reference: each block size with each variant.
struct Trial {
  std::string name;  // of its kind
  Problem problem;
  std::vector<int> block_sizes;
  std::vector<Variant> variants;
  int64_t unused_bytes = 0;  // at the start of the pool
};

// Every combination of query type, cache type, head size, heads, block size, window, output format and graph. The CPU
// gets shorter sequences.
std::vector<Trial> full_product(bool gpu);

// Small single cases with every pair of values of those, soft cap and sinks, and every triple of query type, cache type
// and head size. FP8 queries may take another kernel, so no pair of other values rests on a case that has them.
std::vector<Trial> pairwise_cover(bool gpu);

// For each query and cache type: a long prompt in chunks, pages past 2^32 bytes, and a context of 128k.
std::vector<Trial> long_trials(bool gpu);

}  // namespace quire::test
