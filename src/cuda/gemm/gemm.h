#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "backend/backend.h"

namespace quire::cuda {

class LibraryGemm;

// Linear layers: which can run, how their weights lie, and the product.
class Gemm {
 public:
  // `backend` provides memory, and runs its ops on `stream`.
  Gemm(Backend& backend, cudaStream_t stream);
  ~Gemm();

  static Choice select(const LayerDesc& layer, const DeviceInfo& device);
  PackedWeight pack(const Choice& choice, WeightShard shard);
  // With `first_scale_only`, for a weight that has an `up_ratio`, the first output's scale serves for all. At small
  // batches cuBLASLt is nearly twice as fast with one scale as with a vector of them.
  void run(const LinearArgs& args, bool first_scale_only = false);

 private:
  void run_blocks(const LinearArgs& args);
  void run_widening(const LinearArgs& args);

  Backend& backend_;
  cudaStream_t stream_;
  int processors_;
  std::unique_ptr<LibraryGemm> library_;
  Buffer block_workspace_;
  Buffer widening_workspace_;
};

}  // namespace quire::cuda
