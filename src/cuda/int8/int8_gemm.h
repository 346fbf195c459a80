#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "backend/backend.h"
#include "cuda/cuda_backend.h"
#include "cuda/gemm/dense_plan.h"
#include "cuda/int8/product.h"

namespace quire::cuda {

// Linear layers that round their inputs to INT8: one kernel rounds into a workspace, and the next multiplies.
class Int8Gemm {
 public:
  // `backend` provides memory, and runs its ops on `stream`.
  Int8Gemm(Backend& backend, cudaStream_t stream, const Options& options);

  Choice select(const LayerDesc& layer) const;
  PackedWeight pack(const Choice& choice, WeightShard shard);
  void run(const LinearArgs& args);
  // Does it and returns true, if the layer's kernel can apply the gate.
  bool try_fused(const GatedLinearArgs& args);

 private:
  bool is_dense(const LayerDesc& layer) const;
  // In as many passes as the workspace needs.
  void multiply(const Tensor& in, const PackedWeight& weight, const Tensor& out, bool gated);
  Int8Product round(const Tensor& in, const PackedWeight& weight, const Tensor& out);

  Backend& backend_;
  cudaStream_t stream_;
  int processors_;
  std::optional<DensePlanner> planner_;  // on the sm90 tier
  // From the first `pack` on. They never move, since graphs hold their addresses.
  Buffer codes_;
  Buffer token_scales_;
  Buffer token_zeros_;
  Buffer splits_;
};

}  // namespace quire::cuda
