#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/tracer.h"

namespace quire::profile {

// For a device whose ops have ended when they return.
std::unique_ptr<Tracer> make_clock_tracer(const DeviceInfo& cpu);

}  // namespace quire::profile
