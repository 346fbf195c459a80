#include "cuda/integer/stager.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "base/math.h"

namespace quire::cuda::integer {
namespace {

constexpr int kMaxThreads = 12;
constexpr int64_t kTrayBytes = 24 << 20;
constexpr int64_t kTaskBytes = 512 << 10;

// Fills `to` with what will lie from offset `begin` up to `end`.
void gather(const Manifest& manifest, int64_t begin, int64_t end, std::byte* to) {
  const auto& runs = manifest.runs();
  auto run = std::ranges::partition_point(runs, [&](const auto& one) { return one.offset + one.bytes <= begin; });
  for (; run != runs.end() && run->offset < end; ++run) {
    const int64_t first = std::max(begin, run->offset);
    std::memcpy(to + (first - begin), static_cast<const std::byte*>(run->data) + (first - run->offset),
                std::min(end, run->offset + run->bytes) - first);
  }
}

}  // namespace

int64_t Manifest::add(const void* data, int64_t bytes) {
  const int64_t offset = bytes_;
  if (bytes > 0) runs_.push_back({data, offset, bytes});
  bytes_ += round_up(bytes, 16);
  return offset;
}

Stager::Stager(Backend& backend, cudaStream_t stream)
    : stream_(stream), pool_(std::min(available_cores(), kMaxThreads)) {
  for (Tray& tray : trays_) tray.pinned = backend.allocate_host(kTrayBytes);
}

void Stager::copy(void* device, const Manifest& manifest) {
  for (int64_t start = 0; start < manifest.bytes(); start += kTrayBytes) {
    const Tray& tray = trays_.at(start / kTrayBytes % 2);
    const int64_t bytes = std::min(kTrayBytes, manifest.bytes() - start);
    check(cudaEventSynchronize(tray.sent.get()), "copying to the GPU");
    pool_.for_each(ceil_div(bytes, kTaskBytes), [&](int64_t task, int /*worker*/) {
      const int64_t at = task * kTaskBytes;
      gather(manifest, start + at, start + std::min(at + kTaskBytes, bytes), tray.pinned.as<std::byte>() + at);
    });
    check(cudaMemcpyAsync(static_cast<std::byte*>(device) + start, tray.pinned.data(), bytes, cudaMemcpyHostToDevice,
                          stream_),
          "copying to the GPU");
    check(cudaEventRecord(tray.sent.get(), stream_), "copying to the GPU");
  }
}

}  // namespace quire::cuda::integer
