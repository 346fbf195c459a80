#pragma once

#include <cstdint>
#include <vector>

#include "base/thread_pool.h"
#include "cuda/runtime.h"

namespace quire::cuda {

// Copies pageable memory to the device. One thread cannot fault in a mapped checkpoint as fast as PCIe takes it, so
// several copy pieces into pinned buffers. Those are small and reused, because pinning is slow.
class Uploader {
 public:
  Uploader();

  // Returns when the bytes have arrived.
  void copy(void* device, const void* host, int64_t bytes);

 private:
  struct Lane {
    Stream stream;
    Owned<void*, cudaFreeHost> pinned;
  };

  ThreadPool pool_;
  std::vector<Lane> lanes_;  // by worker
};

}  // namespace quire::cuda
