#pragma once

#include <cstdint>

namespace quire {

// Who is admitted first, and preempted last.
enum class SchedulingPolicy : uint8_t {
  fcfs,      // the earliest to arrive
  priority,  // the lowest Request::priority, then the earliest to arrive
};

}  // namespace quire
