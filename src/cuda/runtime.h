#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

// Error checks, ownership and launches for the CUDA runtime.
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

struct Grid {
  dim3 blocks;
  int64_t threads = 0;
  size_t shared_bytes = 0;
  bool early = false;  // see `await_previous`
  int cluster = 1;     // blocks
};

// An empty grid is no work, not an error.
void launch_kernel(const char* doing, const void* kernel, const Grid& grid, cudaStream_t stream, void** arguments);

}  // namespace quire::cuda
