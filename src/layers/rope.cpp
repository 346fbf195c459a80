#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace quire {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// The share of its frequency that a pair keeps. Those that turned often within the original context keep all, and those
// that barely turned slow down by `factor`. Llama 3 blends between them by the number of turns.
double kept_by_llama3(const RopeConfig& rope, double frequency) {
  const double turns = rope.original_max_positions * frequency / kTurn;
  return (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
}

// YaRN blends by the pair's number.
double kept_by_yarn(const RopeConfig& rope, int pair, int channels) {
  const auto pair_with = [&](double turns) {
    return channels * std::log(rope.original_max_positions / (turns * kTurn)) / (2 * std::log(rope.theta));
  };
  const double fast = pair_with(rope.high_freq_factor);
  const double slow = pair_with(rope.low_freq_factor);
  const double first = std::max(rope.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.truncate ? std::ceil(slow) : slow, channels - 1.0);
  return 1 - (pair - first) / (last == first ? 0.001 : last - first);
}

}  // namespace

std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size, int model_len) {
  const int channels = rope.rotated != 0 ? rope.rotated : head_size;
  // Cached keys cannot turn again as a sequence grows, so one set of factors serves all lengths.
  const std::vector<double>& divisors =
      model_len > rope.original_max_positions ? rope.long_factors : rope.short_factors;
  std::vector<float> frequencies;
  for (int pair = 0; pair < channels / 2; ++pair) {
    double frequency = std::pow(rope.theta, -2.0 * pair / channels);
    const auto blend = [&](double kept) {
      return std::lerp(frequency / rope.factor, frequency, std::clamp(kept, 0.0, 1.0));
    };
    switch (rope.type) {
      case RopeConfig::plain: break;
      case RopeConfig::linear: frequency /= rope.factor; break;
      case RopeConfig::llama3: frequency = blend(kept_by_llama3(rope, frequency)); break;
      case RopeConfig::yarn: frequency = blend(kept_by_yarn(rope, pair, channels)); break;
      case RopeConfig::longrope: frequency /= divisors[pair]; break;
      case RopeConfig::none: frequency = 0; break;
    }
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

std::complex<double> mean_rotation(double frequency, int positions) {
  const double half = frequency / 2;
  if (std::sin(half) == 0) return 1;
  return std::polar(1.0, half * (positions - 1)) * (std::sin(half * positions) / (positions * std::sin(half)));
}

}  // namespace quire
