#include "app/selftest.h"

namespace quire {

bool selftest(const SelftestCommand& command) {
  SelftestOptions options = command.options;
  options.gpu = open_backend(command.device, options.tier)->info().gpu;
  return run_selftest(options);
}

}  // namespace quire
