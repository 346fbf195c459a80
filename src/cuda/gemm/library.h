#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "backend/backend.h"

namespace quire::cuda {

// Products on cuBLASLt.
class LibraryGemm {
 public:
  LibraryGemm(Backend& backend, cudaStream_t stream);
  ~LibraryGemm();

  // Microseconds on Hopper, to set against DensePlanner's.
  static double estimate(const LinearArgs& args);
  void run(const LinearArgs& args);

 private:
  struct Session;

  cudaStream_t stream_;
  Buffer workspace_;
  Buffer ones_;  // float: the token scales of a statically scaled input, whose one scale is folded into the weights'
  std::unique_ptr<Session> session_;
};

}  // namespace quire::cuda
