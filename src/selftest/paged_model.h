#pragma once

#include <optional>
#include <string>
#include <vector>

#include "selftest/attention_terms.h"
#include "selftest/device.h"

namespace quire::test {

struct Work {
  int row = 0;
  int tokens = 0;
  bool nan_values = false;
};

struct PagedOptions {
  AttentionDesc layer;
  int first_block = 0;  // the pages before it are allocated and never touched
  bool rotate = false;
  bool norm = false;
  bool key_offsets = false;
  bool mix = false;
  // Keys and values are chosen to land on what the cache can hold, so that the reference need not guess which way a
  // near-tie went. Otherwise the scales must be powers of two, and keys must be stored as they come.
  bool on_grid = true;
  float k_scale = kCacheScales.k_scale;
  float v_scale = kCacheScales.v_scale;
  float q_scale = kCacheScales.q_scale;
  double sharpness = kSharpness;
  float soft_cap = 0;
  std::optional<double> sinks;  // their mean
  // For batch-invariant mode, by row. A token's inputs then depend on its row and position alone.
  std::vector<int> prompt_lengths;
  int rotated = 0;  // as in RopeStoreArgs
  float q_gain = 1;
};

// One attention layer on a device, beside a float64 copy of what its cache must hold.
class PagedModel {
 public:
  // A batch's device memory, for any work within its bounds.
  struct Step {
    Batch batch;
    int32_t* rows = nullptr;
    int32_t* starts = nullptr;
    Tensor qkv;
    Tensor q;
    void* workspace = nullptr;
    std::vector<Activation> outs;  // one of each format, as if three layers shared the plan
  };

  // `capacities`: the most tokens that each row will hold.
  PagedModel(Backend& backend, const PagedOptions& options, const std::vector<int>& capacities);

  // Stores context without attending to it.
  void store(const std::vector<Work>& work);
  // Makes a row start at `position`. It cannot attend afterwards.
  void skip_to(int row, int position);
  // Makes an empty row start with the first `blocks` blocks of row `from`, which must be full.
  void share(int row, int from, int blocks);

  // The bounds of `work`, plus padding.
  Step make_step(const std::vector<Work>& work, int more_seqs = 0, int more_tokens = 0);
  void load(const Step& step, const std::vector<Work>& work);
  void enqueue_store(const Step& step) const;
  void enqueue(const Step& step) const;
  void expect_queries(const std::string& what, const Step& step) const;
  void expect_results(const std::string& what, const Step& step) const;
  // Exactly the pages that hold tokens have changed.
  void expect_pages(const std::string& what) const;

  // All of the above for one batch.
  void run(const std::string& what, const std::vector<Work>& work, int more_seqs = 0, int more_tokens = 0);

 private:
  struct Sequence {
    int skipped = 0;
    int released = 0;  // blocks that the window has left behind
    std::vector<int32_t> blocks;
    Matrix keys;
    Matrix values;

    int length() const { return skipped + static_cast<int>(keys.rows); }
  };

  Step make_store_step(const std::vector<Work>& work, int more_seqs, int more_tokens);
  void load_batch(const Step& step, const std::vector<Work>& work);
  // Fills with NaN the blocks that no later token of the row can see.
  void release_blocks(int row);
  // Random numbers for a row's tokens from `position` on.
  Matrix draw(int row, int position, int tokens, int64_t cols, DType type, double deviation);
  // Extends a row by random keys and values. Returns the inputs that produce them: keys, then values.
  Matrix extend(const Work& work);
  std::string label(const std::string& what) const;

  Device device_;
  Random random_;
  PagedOptions options_;
  AttentionDesc layer_;
  int64_t page_bytes_;
  int64_t kv_width_;
  int64_t q_width_;
  Scoring scoring_;
  const float* sinks_ = nullptr;
  std::vector<float> frequencies_;
  Matrix q_norm_;
  Matrix k_norm_;
  Matrix key_offsets_;
  RopeStoreArgs rope_;  // all but a step's own arguments
  Buffer pool_;         // starts with a guard page, at block -1
  int block_count_ = 0;
  RowTables tables_;
  std::vector<Sequence> sequences_;
  std::vector<Work> loaded_;
  Matrix expected_q_;
};

}  // namespace quire::test
