#pragma once

#include <cstdint>

#include "cuda/sm90/ptx.cuh"

namespace quire::cuda::sm90 {

// Slots that the producer fills and the consumers empty, in order. Each side counts the tiles that it has passed.
template <int kSlots, int kTileBytes>
struct Ring {
  __device__ uint32_t tile(uint32_t count) const { return tiles + count % kSlots * kTileBytes; }
  __device__ Barrier full(uint32_t count) const { return {barriers + count % kSlots * 16}; }
  __device__ Barrier empty(uint32_t count) const { return {full(count).address + 8}; }
  __device__ void await_full(uint32_t count) const { full(count).wait(count / kSlots % 2); }
  __device__ void await_empty(uint32_t count) const { empty(count).wait((count / kSlots + 1) % 2); }

  // Each consumer warp calls it.
  __device__ void release(uint32_t count) const {
    if (threadIdx.x % kWarp == 0) empty(count).arrive();
  }

  __device__ void init(int fillers, int emptiers) const {
    for (int slot = 0; slot < kSlots; ++slot) {
      full(slot).init(fillers);
      empty(slot).init(emptiers);
    }
  }

  uint32_t tiles;
  uint32_t barriers;  // 16 bytes a slot
};

}  // namespace quire::cuda::sm90
