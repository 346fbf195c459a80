#pragma once

#include <vector>

#include "checkpoint/config.h"

namespace quire {

// Radians a position for each of a head's head_size / 2 pairs of channels.
std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size);

}  // namespace quire
