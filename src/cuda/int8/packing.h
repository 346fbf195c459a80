#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/backend.h"

// How the weights of a layer with INT8 inputs lie on the device.
//
// `values` has a row of `int8_depth` signed bytes for each output, sorted by `order` if the layer has one, and `zeros`
// the sum of each row. `scales` has a float for each output or, in a grouped layer, Int8Groups as [groups, outputs].
namespace quire::cuda {

int int8_depth(const LayerDesc& layer);

// Whether an output has several scales, or zero points.
bool is_int8_grouped(const LayerDesc& layer);

// What `pack_int8` keeps, less a bias.
int64_t int8_packed_bytes(const LayerDesc& layer);
PackedWeight pack_int8(Backend& backend, cudaStream_t stream, const Choice& choice, WeightShard shard);

}  // namespace quire::cuda
