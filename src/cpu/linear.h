#pragma once

#include <cstdint>

#include "backend/ops.h"
#include "cpu/workers.h"

namespace quire::cpu {

// Packs weights into panels, and multiplies by them.
class Linear {
 public:
  explicit Linear(Workers& workers) : workers_(workers) {}

  // What `pack` allocates, but for a bias.
  static int64_t packed_bytes(const LayerDesc& layer);

  PackedWeight pack(const Choice& choice, WeightShard shard, FunctionRef<Buffer(int64_t bytes)> allocate);
  // For a gated layer, `out` gets silu(gate) * up. A layer of experts needs each row's expert, and is fastest if
  // their rows are together.
  void run(const LinearArgs& args, const int32_t* experts = nullptr);

  int64_t scratch_bytes() const { return converted_.bytes() + input_runs_.bytes(); }

 private:
  // Input goes through in passes of this many rows, which bounds the room for its converted copy.
  static constexpr int64_t kPassRows = int64_t{4} * kBlockRows;

  // The rows as the kernel takes them: `in` itself, or a copy in `converted_`.
  Tensor prepare(const PackedWeight& weight, const Tensor& in, const int32_t* experts);

  Workers& workers_;
  // Grown by `pack`, for the widest layer.
  Buffer converted_;
  Buffer input_runs_;  // for integer weights
};

}  // namespace quire::cpu
