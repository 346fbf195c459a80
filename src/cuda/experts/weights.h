#pragma once

#include <cuda_runtime_api.h>

#include "backend/backend.h"
#include "cuda/experts/banded.h"
#include "cuda/integer/packing.h"

// Which layers of experts can run, and how their weights lie. For the dense kernel that is as one tall linear layer's
// do. The others are banded, and FP8's `scales` then has the groups' words before the rows' floats.
namespace quire::cuda {

// Throws Error with the reason if no kernel can run the layer.
Choice choose_experts(const LayerDesc& layer, KernelTier tier);

PackedWeight pack_experts(Backend& backend, cudaStream_t stream, integer::Packer& packer, const Choice& choice,
                          WeightShard shard);

BandedWeights banded_weights(const PackedWeight& weight);

}  // namespace quire::cuda
