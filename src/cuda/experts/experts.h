#pragma once

#include <cuda_runtime_api.h>

#include "backend/backend.h"
#include "cuda/cuda_backend.h"

namespace quire::cuda {

// Mixtures of experts, in every format.
class Experts {
 public:
  // `backend` provides memory, and runs its ops on `stream`.
  Experts(Backend& backend, cudaStream_t stream, const Options& options);

  Choice select(const LayerDesc& layer) const;
  PackedWeight pack(const Choice& choice, WeightShard shard);
  void run(const ExpertsArgs& args);
};

}  // namespace quire::cuda
