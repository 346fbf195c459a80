#pragma once

#include <memory>

#include "app/model_options.h"
#include "step/executor.h"

namespace quire {

class Checkpoint;

// Opens the device, loads the weights, sizes the cache and warms up. Whatever cannot run throws Error with the reason.
// The executor owns all that it needs: `checkpoint` may go once this returns.
std::unique_ptr<Executor> load_executor(const Checkpoint& checkpoint, const ModelOptions& options);

}  // namespace quire
