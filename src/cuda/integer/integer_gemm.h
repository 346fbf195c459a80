#pragma once

#include <cuda_runtime_api.h>

#include "backend/backend.h"
#include "cuda/cuda_backend.h"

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
};

}  // namespace quire::cuda
