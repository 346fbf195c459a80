#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/function_ref.h"

namespace quire::bench {

// Seconds on a clock that never jumps.
double now();

// Seconds after the start. Gaps are gamma-distributed with the shape `burstiness`, and add up to count / rate.
std::vector<double> arrival_times(size_t count, double rate, double burstiness, uint64_t seed);

// Calls `send(index, arrived)` at each arrival, in order, on up to `most` threads at once. `send` must not throw.
// Returns the seconds until the last call had ended.
double send_all(std::span<const double> arrivals, size_t most, bool show_progress,
                FunctionRef<void(size_t, double)> send);

}  // namespace quire::bench
