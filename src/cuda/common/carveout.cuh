#pragma once

#include "cuda/common/device.cuh"

namespace quire::cuda {

// Lets as many blocks as can share a multiprocessor, with those of the next kernel too.
template <auto kKernel, int kBytes>
void prefer_shared_bytes() {
  allow_shared_bytes<kKernel, kBytes>();
  static const cudaError_t status =
      cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel), cudaFuncAttributePreferredSharedMemoryCarveout,
                           cudaSharedmemCarveoutMaxShared);
  check(status, "reserving shared memory");
}

}  // namespace quire::cuda
