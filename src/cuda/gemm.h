#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "backend/backend.h"

namespace quire::cuda {

// Linear layers on cuBLASLt: which can run, how their weights lie, and the product.
class Gemm {
 public:
  // `backend` provides memory, and runs its ops on `stream`.
  Gemm(Backend& backend, cudaStream_t stream);
  ~Gemm();

  static Choice select(const LayerDesc& layer, const DeviceInfo& device);
  PackedWeight pack(const Choice& choice, WeightShard shard);
  // With `first_scale_only`, the first output's scale serves for all. At small batches cuBLASLt is nearly twice as fast
  // with one scale as with a vector of them.
  void run(const LinearArgs& args, bool first_scale_only = false);

 private:
  struct Library;

  void pack_fp8(PackedWeight& packed, WeightShard shard);

  Backend& backend_;
  cudaStream_t stream_;
  Buffer workspace_;
  Buffer ones_;  // float: the token scales of a statically scaled input, whose one scale is folded into the weights'
  std::unique_ptr<Library> library_;
};

}  // namespace quire::cuda
