#pragma once

#include <cstdint>

#include "cuda/attention/task.cuh"
#include "cuda/sm90/ring.cuh"

// The prefill kernel's shared memory: tiles of 128 queries, keys or values in 16 bits, in two rings.
namespace quire::cuda::sm90 {

inline constexpr int kTileRows = kPrefillRows;
inline constexpr int kPanelChannels = 64;  // a tile is a panel for each of these, with rows of 128 swizzled bytes
inline constexpr int kPanelBytes = kTileRows * 128;

// Where a row's `piece`th 16 bytes lie in a tile.
__device__ inline uint32_t place(int row, int piece) {
  return piece / 8 * kPanelBytes + row * 128 + ((piece ^ row) & 7) * 16;
}

// An item's keys and values pass through their ring in the order of use: K0, K1, V0, K2, V1, ...
template <class F>
struct Tiles {
  static constexpr int kTileBytes = F::kHeadSize / kPanelChannels * kPanelBytes;
  static constexpr int kQuerySlots = 2;
  static constexpr int kCacheSlots = 4;
  static constexpr int kAllTileBytes = (kQuerySlots + kCacheSlots) * kTileBytes;
  static constexpr int kBarrierBytes = (kQuerySlots + kCacheSlots) * 16;
  static constexpr int kBytes = kAllTileBytes + kBarrierBytes + kQuerySlots * sizeof(int);

  __device__ explicit Tiles(std::byte* shared)
      : queries{shared_address(shared), shared_address(shared) + kAllTileBytes},
        cache{queries.tiles + kQuerySlots * kTileBytes, queries.barriers + kQuerySlots * 16},
        tasks(reinterpret_cast<int*>(shared + kAllTileBytes + kBarrierBytes)) {}

  // The number of the task whose queries these are; one past the last task ends the kernel.
  __device__ int& task(uint32_t count) const { return tasks[count % kQuerySlots]; }

  Ring<kQuerySlots, kTileBytes> queries;
  Ring<kCacheSlots, kTileBytes> cache;
  int* tasks;
};

}  // namespace quire::cuda::sm90
