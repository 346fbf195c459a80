#pragma once

#include <cstdint>
#include <vector>

#include "backend/ops.h"
#include "cpu/workers.h"

namespace quire::cpu {

// Packs weights into panels, and multiplies by them.
class Linear {
 public:
  explicit Linear(Workers& workers) : workers_(workers) {}

  PackedWeight pack(const Choice& choice, WeightShard shard, FunctionRef<Buffer(int64_t bytes)> allocate);
  void run(const LinearArgs& args);

  int64_t scratch_bytes() const { return converted_.bytes(); }

 private:
  // Input goes through in passes of this many rows, which bounds the room for its converted copy.
  static constexpr int64_t kPassRows = int64_t{4} * kBlockRows;

  Workers& workers_;
  Buffer converted_;  // grown by `pack`, for the widest layer
  std::vector<float> static_scales_ = std::vector<float>(kPassRows);
};

}  // namespace quire::cpu
