#pragma once

#include <complex>
#include <vector>

#include "checkpoint/config.h"

namespace quire {

// Radians a position for each pair of channels that turns, when serving contexts of up to `model_len` tokens.
std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size, int model_len);

// The mean of a pair's rotation over the first so many positions: about 1 if it barely turns there, and 0 if often.
std::complex<double> mean_rotation(double frequency, int positions);

}  // namespace quire
