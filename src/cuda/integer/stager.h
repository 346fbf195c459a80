#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "base/thread_pool.h"
#include "cuda/runtime.h"

namespace quire::cuda::integer {

// Runs of host memory, and where each will lie in one device buffer.
class Manifest {
 public:
  struct Run {
    const void* data;
    int64_t offset;
    int64_t bytes;
  };

  // Gives the offset, a multiple of 16.
  int64_t add(const void* data, int64_t bytes);

  const std::vector<Run>& runs() const { return runs_; }
  int64_t bytes() const { return bytes_; }

 private:
  std::vector<Run> runs_;
  int64_t bytes_ = 0;
};

// Uploads many runs at once. A mixture of experts has tens of thousands, each too small for `Backend::upload` to share
// among its threads.
class Stager {
 public:
  Stager(Backend& backend, cudaStream_t stream);

  // The runs have been read when it returns, and arrive in the stream's order.
  void copy(void* device, const Manifest& manifest);

 private:
  struct Tray {
    Buffer pinned;
    Event sent = make_event();
  };

  cudaStream_t stream_;
  ThreadPool pool_;
  std::array<Tray, 2> trays_;  // one is filled while the other is sent
};

}  // namespace quire::cuda::integer
