#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace quire {

std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size) {
  std::vector<float> frequencies;
  for (int channel = 0; channel < head_size; channel += 2) {
    double frequency = std::pow(rope.theta, -static_cast<double>(channel) / head_size);
    if (rope.type == RopeConfig::llama3) {
      // Pairs that turned often within the original context stay, those that barely turned slow down by `factor`, and
      // those between get a blend.
      const double turns = rope.original_max_positions * frequency / (2 * std::numbers::pi);
      const double kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
      frequency = std::lerp(frequency / rope.factor, frequency, std::clamp(kept, 0.0, 1.0));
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
