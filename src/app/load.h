#pragma once

#include <memory>
#include <optional>

#include "app/model_options.h"
#include "step/executor.h"

namespace quire {

class Checkpoint;
class Runner;

// Opens the device, loads the weights, sizes the cache and warms up. Whatever cannot run throws Error with the reason.
// The executor owns all that it needs: `checkpoint` may go once this returns.
std::unique_ptr<Executor> load_executor(const Checkpoint& checkpoint, const ModelOptions& options);

// The same. `depth`, if given, is the number of steps in flight, whatever suits the device. A back end that
// is given stands in for the one that the options name.
std::unique_ptr<Runner> load_runner(const Checkpoint& checkpoint, const ModelOptions& options, std::optional<int> depth,
                                    std::unique_ptr<Backend> owned_backend = nullptr);

}  // namespace quire
