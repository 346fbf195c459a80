#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <utility>
#include <vector>

// Random numbers that equal those of vLLM's benchmarks for the same seed, so that both tools ask for the same work.
namespace quire::bench {

// NumPy's `default_rng(seed)`: PCG64, seeded through a SeedSequence.
class NumpyDraws {
 public:
  explicit NumpyDraws(uint64_t seed);

  // As `integers(least, most + 1)`, for a range of under 2^32.
  int64_t between(int64_t least, int64_t most);

 private:
  uint32_t next();

  __uint128_t state_ = 0;
  __uint128_t increment_ = 0;
  std::optional<uint32_t> spare_;  // the upper half of the last output
};

// Python's `random` after `seed(seed)`.
class PythonDraws {
 public:
  explicit PythonDraws(uint64_t seed);

  // As `randrange(count)`, for a count of under 2^32.
  size_t below(size_t count);

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (size_t count = items.size(); count > 1; --count) std::swap(items[count - 1], items[below(count)]);
  }

 private:
  std::mt19937 twister_;
};

}  // namespace quire::bench
