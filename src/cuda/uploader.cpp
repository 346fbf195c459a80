#include "cuda/uploader.h"

#include <algorithm>
#include <cstring>

#include "base/math.h"

namespace quire::cuda {
namespace {

constexpr int kMaxLanes = 12;
constexpr int64_t kPieceBytes = 1 << 20;

}  // namespace

Uploader::Uploader() : pool_(std::min(available_cores(), kMaxLanes)) {
  for (int worker = 0; worker < pool_.size(); ++worker) {
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, kPieceBytes), "pinning host memory");
    lanes_.push_back({.stream = make_stream(), .pinned = Owned<void*, cudaFreeHost>(pinned)});
  }
}

void Uploader::copy(void* device, const void* host, int64_t bytes) {
  pool_.for_each(ceil_div(bytes, kPieceBytes), [&](int64_t piece, int worker) {
    const Lane& lane = lanes_[worker];
    const int64_t offset = piece * kPieceBytes;
    const int64_t count = std::min(kPieceBytes, bytes - offset);
    std::memcpy(lane.pinned.get(), static_cast<const char*>(host) + offset, count);
    check(cudaMemcpyAsync(static_cast<char*>(device) + offset, lane.pinned.get(), count, cudaMemcpyHostToDevice,
                          lane.stream.get()),
          "copying to the GPU");
    check(cudaStreamSynchronize(lane.stream.get()), "copying to the GPU");
  });
}

}  // namespace quire::cuda
