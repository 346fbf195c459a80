#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <optional>

#include "backend/backend.h"
#include "cuda/cuda_backend.h"
#include "cuda/gemm/dense_plan.h"

namespace quire::cuda {

class LibraryGemm;

// Linear layers: which can run, how their weights lie, and the product.
class Gemm {
 public:
  // `backend` provides memory, and runs its ops on `stream`.
  Gemm(Backend& backend, cudaStream_t stream, const Options& options);
  ~Gemm();

  Choice select(const LayerDesc& layer) const;
  PackedWeight pack(const Choice& choice, WeightShard shard);
  void run(const LinearArgs& args);
  // Does it and returns true, if the layer's kernel can apply the gate.
  bool try_fused(const GatedLinearArgs& args);

 private:
  void run_dense(const LinearArgs& args);
  void run_blocks(const LinearArgs& args);
  void run_widening(const LinearArgs& args);

  Backend& backend_;
  cudaStream_t stream_;
  int processors_;
  bool batch_invariant_;
  std::unique_ptr<LibraryGemm> library_;
  std::optional<DensePlanner> planner_;  // on the sm90 tier
  Buffer block_workspace_;
  Buffer widening_workspace_;
};

}  // namespace quire::cuda
