#pragma once

#include <numeric>

#include "base/math.h"
#include "bench.h"

namespace quire {

// `seqs` sequences of `length` tokens, of which the last `query` are this step's. Ragged ones are spread evenly from
// nothing to twice that. All have the same blocks for their first `shared` tokens.
struct BatchShape {
  int seqs;
  int query;
  int length;
  bool ragged = false;
  int shared = 0;
};

// A step's tables, ready for `plan_attention`, and a random cache in shuffled pages.
class PagedBatch {
 public:
  static constexpr int kBlockTokens = 64;

  PagedBatch(Bench& bench, const AttentionDesc& layer, const BatchShape& shape)
      : backend_(bench.backend()), page_bytes(backend_.select(layer).page_bytes) {
    const int seqs = shape.seqs;
    const int tokens = seqs * shape.query;
    const int longest = shape.ragged ? 2 * shape.length : shape.length;
    const int max_blocks = ceil_div(longest, kBlockTokens);
    const int shared_blocks = shape.shared / kBlockTokens;
    std::vector<int32_t> blocks(int64_t{seqs} * max_blocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, std::mt19937());
    for (int64_t seq = 1; seq < seqs; ++seq) std::copy_n(blocks.begin(), shared_blocks, &blocks[seq * max_blocks]);
    layer_bytes_ = std::ssize(blocks) * page_bytes;
    const int64_t used_bytes = layer_bytes_ - int64_t{seqs - 1} * shared_blocks * page_bytes;
    layers_ = std::clamp<int64_t>((int64_t{256} << 20) / used_bytes, 1, Bench::kRepeats);
    pages_ = bench.random_buffer(layer.cache_dtype, layers_ * layer_bytes_ / size_of(layer.cache_dtype));

    std::vector<int32_t> cached(seqs);
    std::vector<int32_t> rows(seqs);
    std::vector<int32_t> starts(seqs + 1, tokens);
    for (int seq = 0; seq < seqs; ++seq) {
      cached[seq] = (shape.ragged ? shape.length * (2 * (seq * 37 % seqs) + 1) / seqs : shape.length) - shape.query;
      rows[seq] = seq;
      starts[seq] = seq * shape.query;
    }
    std::vector<RowRules> rules(seqs);
    for (RowRules& rule : rules) rule.prompt_length = shape.query > 8 ? shape.length : 0;
    tables = {.tokens = zeros<int32_t>(int64_t{seqs} * longest),
              .lengths = hold(cached),
              .blocks = hold(blocks),
              .max_len = longest,
              .max_blocks = max_blocks,
              .block_tokens = kBlockTokens,
              .rules = hold(rules)};
    batch = {.seqs = seqs,
             .tokens = tokens,
             .max_query = shape.query,
             .rows = hold(rows),
             .starts = hold(starts),
             .lengths = zeros<int32_t>(seqs),
             .ids = zeros<int32_t>(tokens),
             .positions = zeros<int32_t>(tokens),
             .slots = zeros<int64_t>(tokens)};
    workspace = zeros<std::byte>(backend_.attention_workspace(layer, seqs, tokens));
    backend_.gather_inputs({.tables = tables, .batch = batch});
  }

  // There are enough layers that, taken in turn, none is still in L2.
  CacheLayer cache(int repeat) const { return {pages_.as<std::byte>() + repeat % layers_ * layer_bytes_}; }

 private:
  template <class T>
  T* hold(const std::vector<T>& values) {
    return held_.emplace_back(backend_.uploaded(values)).template as<T>();
  }
  template <class T>
  T* zeros(int64_t count) {
    return held_.emplace_back(backend_.zeroed(count * int64_t{sizeof(T)})).template as<T>();
  }

  Backend& backend_;
  std::vector<Buffer> held_;
  Buffer pages_;
  int64_t layer_bytes_ = 0;
  int64_t layers_ = 0;

 public:
  int64_t page_bytes;
  RowTables tables;
  Batch batch;
  void* workspace = nullptr;
};

}  // namespace quire
