#include "app/bench/draws.h"

#include <array>
#include <bit>

namespace quire::bench {
namespace {

constexpr __uint128_t join(uint64_t high, uint64_t low) { return __uint128_t{high} << 64 | low; }

constexpr __uint128_t kPcgMultiplier = join(0x2360ed051fc65da4, 0x4385df649fccf645);

// SeedSequence's hash, whose constant moves on with every word.
struct WordHash {
  uint32_t constant;
  uint32_t step;

  uint32_t operator()(uint32_t word) {
    word ^= constant;
    constant *= step;
    word *= constant;
    return word ^ word >> 16;
  }
};

std::array<uint64_t, 4> expand(uint64_t seed) {
  WordHash absorb{0x43b0d7e5, 0x931e8875};
  std::array<uint32_t, 4> pool{absorb(seed), absorb(seed >> 32), absorb(0), absorb(0)};
  for (const uint32_t& from : pool) {
    for (uint32_t& to : pool) {
      if (&from == &to) continue;
      to = 0xca01f9dd * to - 0x4973f715 * absorb(from);
      to ^= to >> 16;
    }
  }
  WordHash emit{0x8b51f9dd, 0x58f38ded};
  std::array<uint64_t, 4> words{};
  for (size_t half = 0; half < 8; ++half) words[half / 2] |= uint64_t{emit(pool[half % 4])} << half % 2 * 32;
  return words;
}

// The Mersenne Twister's seeding from a list of words, as a seed sequence for the standard engine.
struct TwisterSeed {
  using result_type = uint32_t;
  uint64_t seed;

  void generate(uint32_t* state, const uint32_t* end) const {
    const auto size = static_cast<uint32_t>(end - state);
    const auto previous = [&](uint32_t at) { return state[at - 1] ^ state[at - 1] >> 30; };
    state[0] = 19650218;
    for (uint32_t at = 1; at < size; ++at) state[at] = 1812433253 * previous(at) + at;
    const uint32_t words = seed >> 32 ? 2 : 1;
    for (uint32_t step = 0; step < 2 * size - 1; ++step) {
      const uint32_t at = 1 + step % (size - 1);
      const uint32_t word = step % words;
      state[at] = step < size ? (state[at] ^ previous(at) * 1664525) + static_cast<uint32_t>(seed >> word * 32) + word
                              : (state[at] ^ previous(at) * 1566083941) - at;
      if (at == size - 1) state[0] = state[at];
    }
    state[0] = 0x80000000;
  }
};

}  // namespace

NumpyDraws::NumpyDraws(uint64_t seed) {
  const auto words = expand(seed);
  increment_ = join(words[2], words[3]) << 1 | 1;
  state_ = (increment_ + join(words[0], words[1])) * kPcgMultiplier + increment_;
}

uint32_t NumpyDraws::next() {
  if (spare_) return *std::exchange(spare_, std::nullopt);
  state_ = state_ * kPcgMultiplier + increment_;
  const uint64_t output = std::rotr(static_cast<uint64_t>(state_ ^ state_ >> 64), static_cast<int>(state_ >> 122));
  spare_ = output >> 32;
  return output;
}

int64_t NumpyDraws::between(int64_t least, int64_t most) {
  if (least == most) return least;
  // Lemire's method: a product whose lower half falls under `biased` is drawn again.
  const uint64_t count = most - least + 1;
  const uint64_t biased = (uint64_t{1} << 32) % count;
  uint64_t product = next() * count;
  while (static_cast<uint32_t>(product) < biased) product = next() * count;
  return least + static_cast<int64_t>(product >> 32);
}

PythonDraws::PythonDraws(uint64_t seed) {
  TwisterSeed sequence{seed};
  twister_.seed(sequence);
}

size_t PythonDraws::below(size_t count) {
  for (;;) {
    if (const size_t value = twister_() >> (32 - std::bit_width(count)); value < count) return value;
  }
}

}  // namespace quire::bench
