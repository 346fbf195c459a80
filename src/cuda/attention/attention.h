#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/ops.h"

namespace quire::cuda {

// Paged attention: what it can run, and which kernels run it.
class Attention {
 public:
  // With `sm90`, prefill runs on Hopper's own instructions.
  Attention(int processors, bool sm90, cudaStream_t stream) : processors_(processors), sm90_(sm90), stream_(stream) {}

  AttentionChoice select(const AttentionDesc& layer) const;
  int64_t workspace(const AttentionDesc& layer, int seqs, int tokens) const;

  void plan(const PlanAttentionArgs& args) const;
  // The output is wide or fp8_static.
  void attend(const AttendArgs& args) const;

 private:
  int processors_;
  bool sm90_;
  cudaStream_t stream_;
};

}  // namespace quire::cuda
