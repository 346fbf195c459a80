#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/common/device.cuh"

namespace quire::cuda {

// A token's experts from the best down, the lowest number first among equals. A whole warp makes each call.
class Ranking {
 public:
  __device__ Ranking(const float* logits, int experts) : logits_(logits), experts_(experts) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = key_at(i * kWarp + lane());
  }

  // Moves on to the next expert. There must be one.
  __device__ void advance() {
    uint32_t best = 0;
    uint32_t owner = 0;
    each([&](uint32_t key, uint32_t expert) {
      const uint32_t bound = expert > expert_ ? key_ + 1 : key_;  // those that are left lie below it
      const uint32_t candidate = key < bound ? key : 0;
      owner = candidate > best ? expert : owner;
      best = max(best, candidate);
    });
    key_ = __reduce_max_sync(kAllLanes, best);
    expert_ = __reduce_min_sync(kAllLanes, best == key_ ? owner : UINT32_MAX);
  }

  __device__ int expert() const { return static_cast<int>(expert_); }
  __device__ float logit() const { return logit_of(key_); }

  // Of exp(logit - peak) over all experts.
  __device__ float total(float peak) const {
    float sum = 0;
    each([&](uint32_t key, uint32_t /*expert*/) { sum += expf(key == 0 ? -INFINITY : logit_of(key) - peak); });
    return lane_reduce(sum, Sum());
  }

 private:
  static constexpr int kHeld = 4;  // keys in each lane's registers; the rest are read again
  static constexpr uint32_t kSign = 0x80000000U;
  static constexpr uint32_t kNanKey = UINT32_MAX - 2;

  static __device__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }
  static __device__ float logit_of(uint32_t key) { return __uint_as_float((key & kSign) != 0 ? key ^ kSign : ~key); }

  // Keys sort as logits do, with a NaN on top. Past the last expert is 0, which lies below them all.
  __device__ uint32_t key_at(int expert) const {
    const float logit = __ldcg(logits_ + min(expert, experts_ - 1));
    const uint32_t bits = logit == 0 ? 0 : __float_as_uint(logit);
    const uint32_t key = isnan(logit) ? kNanKey : (bits & kSign) != 0 ? ~bits : bits | kSign;
    return expert < experts_ ? key : 0;
  }

  __device__ void each(auto visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) visit(held_[i], i * kWarp + lane());
#pragma unroll 1
    for (int first = kHeld * kWarp; first < experts_; first += kHeld * kWarp) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) visit(key_at(first + i * kWarp + lane()), first + i * kWarp + lane());
    }
  }

  const float* logits_;
  int experts_;
  uint32_t held_[kHeld];
  uint32_t key_ = kNanKey + 1;
  uint32_t expert_ = 0;
};

}  // namespace quire::cuda
