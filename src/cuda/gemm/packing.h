#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/backend.h"

// How a linear layer's weights lie on the device.
//
// `values` holds the parts one after another: row-major, or tiled for the widening kernel. FP8's `scales` starts with a
// float for each output, times a static input scale if the kernel takes one. Any block scales follow.
namespace quire::cuda {

// At least what `pack_weights` keeps.
int64_t packed_bytes(const Choice& choice);
PackedWeight pack_weights(Backend& backend, cudaStream_t stream, const Choice& choice, WeightShard shard);

// [outputs / 16, groups], or null if the kernel needs none.
const float* block_scales(const PackedWeight& weight);

}  // namespace quire::cuda
