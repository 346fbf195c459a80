#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "backend/backend.h"

// From a checkpoint's integer matrices to the layout of layout.h, for a plain layer or for stacked experts.
namespace quire::cuda::integer {

// Throws Error with the reason if the layout cannot hold the layer.
void check_layer(const LayerDesc& layer);

// Of all the buffers but the bias.
int64_t packed_bytes(const LayerDesc& layer);

class Stager;

// Uploads the tensors as they are stored, and repacks them on the device. A layer takes two launches and one wait,
// however many parts it has.
class Packer {
 public:
  Packer(Backend& backend, cudaStream_t stream);
  ~Packer();

  PackedWeight pack(const Choice& choice, WeightShard shard);

 private:
  Backend& backend_;
  cudaStream_t stream_;
  std::unique_ptr<Stager> stager_;  // made at the first use: most models have no integer weights
};

}  // namespace quire::cuda::integer
