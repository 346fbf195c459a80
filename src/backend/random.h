#pragma once

#include <cmath>
#include <cstdint>

#include "base/math.h"

// Sampling noise as a pure function of seed, position and token, so that neither the batch nor the device changes it.
namespace quire {

// SplitMix64's output function.
QUIRE_HOST_DEVICE inline uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

inline constexpr uint64_t kGoldenGamma = 0x9e3779b97f4a7c15ULL;

QUIRE_HOST_DEVICE inline uint64_t noise_key(uint64_t seed, int position) {
  return mix_bits(mix_bits(seed + kGoldenGamma) + static_cast<uint64_t>(position) * kGoldenGamma);
}

// It never reaches 0 or 1.
QUIRE_HOST_DEVICE inline float uniform_noise(uint64_t key, int token) {
  const auto bits = static_cast<uint32_t>(mix_bits(key + static_cast<uint64_t>(token) * kGoldenGamma) >> 32);
  return fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
}

// Standard Gumbel noise, which is at most -log(u). The winners come from u near 0, where a float is densest.
QUIRE_HOST_DEVICE inline float gumbel_of(float u) { return -logf(-log1pf(-u)); }
QUIRE_HOST_DEVICE inline float gumbel_noise(uint64_t key, int token) { return gumbel_of(uniform_noise(key, token)); }

}  // namespace quire
