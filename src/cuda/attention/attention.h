#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/backend.h"
#include "cuda/attention/plan.h"
#include "cuda/cuda_backend.h"

namespace quire::cuda {

// Paged attention: what it can run, and which kernels run it.
class Attention {
 public:
  Attention(const DeviceInfo& device, const Options& options, cudaStream_t stream);

  AttentionChoice select(AttentionDesc layer) const;
  int64_t workspace(const AttentionDesc& layer, int seqs, int tokens) const;

  void plan(const PlanAttentionArgs& args);

  // Not where a scale depends on several heads, which different blocks compute.
  static bool can_write(const AttentionDesc& layer, ActFormat format) {
    return format.kind == ActFormat::fp8_group ? layer.head_size % kScaleGroup == 0
                                               : format.kind != ActFormat::fp8_token;
  }
  void attend(const AttendArgs& args);

 private:
  bool multiplies_fp8(const AttentionDesc& layer) const;

  bool sm90_;
  PlanRules rules_;
  bool short_sums_;
  cudaStream_t stream_;
  bool just_planned_ = true;  // the kernel ahead of the next `attend` may be the one that writes its plan
};

}  // namespace quire::cuda
