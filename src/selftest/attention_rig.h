#pragma once

#include <deque>
#include <vector>

#include "selftest/attention_data.h"

namespace quire::test {

// Runs one set of AttentionData after another on a back end, in memory that it keeps between them.
class AttentionRig {
 public:
  // With `exact` it keeps no buffer that is longer than needed, so that a memory checker sees a stray access.
  AttentionRig(Backend& backend, bool exact) : backend_(backend), exact_(exact) {}

  // `data` must stay unchanged until the next call.
  void load(const AttentionData& data);
  // Stores the cached tokens in shuffled pages of NaN, none of which lies in the pool's first `unused_bytes`.
  void place(const AttentionChoice& choice, int64_t unused_bytes = 0);
  // Stores the new tokens and attends. The result lasts until the next `place`.
  Output run(ActFormat format, bool graph);

 private:
  struct Step {
    Batch batch;
    int first = 0;  // its row in qkv
  };

  void* reserve(Buffer& buffer, int64_t bytes, bool host = false);
  template <class T>
  T* upload(Buffer& buffer, const std::vector<T>& values);
  void make_steps();
  void store(const Step& step) const;
  void expect_written(const std::byte* page, int64_t bytes) const;

  Backend& backend_;
  bool exact_;
  const AttentionData* data_ = nullptr;
  AttentionDesc layer_;
  Tensor qkv_;
  Tensor q_;
  RowTables tables_;
  CacheLayer cache_ = kCacheScales;
  std::vector<int32_t> cached_lengths_;
  std::vector<Step> steps_;  // the first stores the cached tokens
  size_t results_used_ = 0;
  struct {
    Buffer qkv, q, frequencies, sinks, tokens, lengths, blocks, sampling, pool, workspace, out, wide, scales;
    Buffer lists, batch_lengths, ids, positions, slots;
    std::deque<Buffer> results;
  } memory_;
};

}  // namespace quire::test
