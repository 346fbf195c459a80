#pragma once

#include "app/device.h"
#include "selftest/selftest.h"

namespace quire {

struct SelftestCommand {
  Device device = Device::automatic;
  SelftestOptions options;  // but for `gpu`, which follows from the device
};

// True if all passed. Throws Error, as `serve` would, for a device or a tier that this machine lacks. The program must
// link quire_selftest_cases.
bool selftest(const SelftestCommand& command);

}  // namespace quire
