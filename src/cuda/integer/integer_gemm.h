#pragma once

#include <cuda_runtime_api.h>

#include "backend/backend.h"
#include "cuda/cuda_backend.h"
#include "cuda/integer/packing.h"
#include "cuda/integer/product.h"

namespace quire::cuda {

// Linear layers with 4-bit or 8-bit integer weights and 16-bit inputs.
class IntegerGemm {
 public:
  // `backend` provides memory, and runs its ops on `stream`.
  IntegerGemm(Backend& backend, cudaStream_t stream, const Options& options);

  Choice select(const LayerDesc& layer) const;
  PackedWeight pack(const Choice& choice, WeightShard shard);
  void run(const LinearArgs& args);
  // Does it and returns true, if the layer's kernel can apply the gate.
  bool try_fused(const GatedLinearArgs& args);

  // For the search for better plans: the product under any plan of `planner`'s. `in` is by place, and a gated layer
  // applies its gate.
  const integer::Planner& planner() const { return planner_; }
  void multiply(const Tensor& in, const PackedWeight& weight, const Tensor& out, const integer::Plan& plan) const;

 private:
  void reorder_and_multiply(const Activation& in, const PackedWeight& weight, const Tensor& out) const;

  template <class... Args>
  void on_tier(const Args&... args) const {
    backend_.info().tier == KernelTier::sm90 ? sm90::launch(args..., stream_) : sm80::launch(args..., stream_);
  }

  Backend& backend_;
  cudaStream_t stream_;
  integer::Packer packer_;
  integer::Planner planner_;
  // These come with the first layer that needs them, and never move.
  Buffer partials_;
  Buffer reordered_;
};

}  // namespace quire::cuda
