#pragma once

#include <cstdint>

#include "cuda/sm90/cluster.cuh"

namespace quire::cuda::sm90 {

// A place in a product's ring, whose number of slots is chosen at launch. Weights and tokens fill a slot apart.
//
// Weights are fetched before the kernel ahead has ended, but only a window of them is in flight at a time. Memory
// serves requests in order, so a whole ring's worth would hold up each load of that kernel by several microseconds.
struct Cursor {
  static constexpr int kMaxSlots = 18;
  using Barriers = uint64_t[kMaxSlots][3];

  __device__ Barrier empty() const { return {barriers + 24 * slot}; }
  __device__ Barrier full(bool weights) const { return {barriers + 24 * slot + (weights ? 8 : 16)}; }

  // A warp sets up one barrier at a time, in about 60 cycles, so all the block's warps share the work.
  __device__ void init(int slots, int emptiers, int warp, int warps) const {
    if (!elect_one()) return;
#pragma unroll 1
    for (Cursor own{barriers, warp}; own.slot < slots; own.slot += warps) {
      own.empty().init(emptiers);
      own.full(true).init(1);
      own.full(false).init(1);
    }
    publish_barriers();
  }

  // Before a producer's copy.
  __device__ void claim(bool weights, int bytes) const {
    empty().wait(parity ^ 1);
    full(weights).arrive_expecting(bytes);
  }

  __device__ void await_full() const {
    full(true).wait(parity);
    full(false).wait(parity);
  }

  // For the end of the window.
  __device__ void pass_weights(int slots) {
    full(true).wait(parity);
    advance(slots);
  }

  __device__ void advance(int slots) {
    if (++slot < slots) return;
    slot = 0;
    parity ^= 1;
  }

  uint32_t barriers;
  int slot = 0;
  uint32_t parity = 0;
};

}  // namespace quire::cuda::sm90
