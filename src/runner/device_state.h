#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "step/executor.h"

namespace quire {

// The row tables and the batch, in one arena whose addresses never change, and the way that a plan gets into them.
class DeviceState {
 public:
  DeviceState(Backend& backend, const Capacity& capacity);

  // What each cache group has to itself. `gather_inputs` runs once for each, and advances the lengths that it is given.
  struct Group {
    int32_t* blocks = nullptr;
    int32_t* lengths = nullptr;
    int64_t* slots = nullptr;
  };

  // These two are the first group's.
  const RowTables& tables() const { return tables_; }
  Batch batch(int seqs, int tokens, int max_query) const;

  const Group& group(int index) const { return groups_[index]; }

  // Enqueues the ops that fill `batch`, and every group's slots.
  void gather(const Batch& batch) const;

  // For each Work that samples, in order: its row, and the index of its last token in the batch. If none does, token 0
  // is picked.
  const int32_t* sampled_rows() const { return sampled_rows_; }
  const int32_t* picks() const { return picks_; }
  const int32_t* positions() const { return batch_.positions; }

  // Enqueues the one op that applies `plan`, as a batch padded to `seqs` sequences. That op reads `staging`, host
  // memory that is enlarged if need be, and must be left alone until the step has ended.
  void apply(const StepPlan& plan, int seqs, Buffer& staging);

 private:
  int64_t lay_out(int32_t* arena);
  void write(const void* destination, std::span<const int32_t> words);
  void write(const void* destination, int32_t word) { write(destination, {&word, 1}); }
  void write_rules(const RowInit& init);
  void write_batch(const StepPlan& plan, int seqs);

  Backend& backend_;
  int rows_;
  int step_tokens_;
  Buffer arena_;
  RowTables tables_;
  Batch batch_;
  std::vector<Group> groups_;
  const int32_t* sampled_rows_ = nullptr;
  const int32_t* picks_ = nullptr;

  // The upload that is being put together.
  std::vector<ScatterArgs::Run> runs_;
  std::vector<int32_t> words_;
};

}  // namespace quire
