#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

// Error checks and ownership for the CUDA runtime.
namespace quire::cuda {

// Throws Error, saying what was being done, unless `status` is success.
void check(cudaError_t status, const char* doing);

template <auto kDestroy>
struct Destroy {
  template <class T>
  void operator()(T* handle) const {
    kDestroy(handle);
  }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

Stream make_stream();
Event make_event();

}  // namespace quire::cuda
