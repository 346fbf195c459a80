#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "backend/backend.h"
#include "cuda/cuda_backend.h"
#include "cuda/experts/plan.h"
#include "cuda/experts/workspace.h"
#include "cuda/integer/packing.h"

namespace quire::cuda {

// Mixtures of experts, in every format.
class Experts {
 public:
  // `backend` provides memory, and runs its ops on `stream`.
  Experts(Backend& backend, cudaStream_t stream, const Options& options);

  Choice select(const LayerDesc& layer) const;
  PackedWeight pack(const Choice& choice, WeightShard shard);
  void run(const ExpertsArgs& args);

 private:
  void run_pass(const ExpertsArgs& args);
  void run_lone(const ExpertsArgs& args, const Tensor& activated) const;
  // `tokens` is given if `in` has a row for each token.
  void multiply(const PackedWeight& weight, const ProductPlan& plan, const TileList& tiles, const Activation& in,
                const Routes* tokens, const Tensor& out, float out_scale = 1) const;
  template <class Args>
  void on_tier(const Args& args) const;

  Backend& backend_;
  cudaStream_t stream_;
  KernelTier tier_;
  int processors_;
  bool batch_invariant_;
  std::function<void(ExpertsPlan&)> adjust_;
  integer::Packer packer_;
  ExpertsWorkspace workspace_;
};

}  // namespace quire::cuda
