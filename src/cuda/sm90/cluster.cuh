#pragma once

#include <cstdint>

#include "cuda/sm90/ptx.cuh"

// The instructions by which the blocks of a cluster work together. A block launched in none is a cluster of one.
namespace quire::cuda::sm90 {

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Lets the cluster see the barriers that this thread has set up, after the next `sync_cluster`.
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// At the same barrier in the cluster's block `rank`, if `wanted`.
__device__ inline void arrive_at(Barrier barrier, uint32_t rank, bool wanted) {
  asm volatile(
      "{ .reg .b32 there; .reg .pred p; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 there, %0, %1; @p "
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier.address),
      "r"(rank), "r"(wanted ? 1 : 0)
      : "memory");
}

// How L2 treats what a copy reads.
__device__ inline uint64_t cache_policy(bool read_once) {
  uint64_t policy = 0;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Starts copying a box of a `map_chunks` map to the same place in each block that has a bit in `blocks`, or with no
// bits to this one alone.
__device__ inline void share_box(uint32_t to, const CUtensorMap& map, int column, int row, int chunk, Barrier done,
                                 uint16_t blocks, uint64_t policy) {
  if (blocks == 0) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, "
        "%3, 0, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(chunk), "r"(done.address), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
        "[%0], [%1, {%2, %3, 0, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(chunk), "r"(done.address), "h"(blocks), "l"(policy)
        : "memory");
  }
}

}  // namespace quire::cuda::sm90
