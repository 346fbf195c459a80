#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"
#include "backend/tracer.h"
#include "step/executor.h"

namespace quire::profile {

using Load = FunctionRef<std::unique_ptr<Executor>(std::unique_ptr<Backend>)>;

// The executor that `load` builds on `backend`, with its steps accounted for. When it is destroyed it writes a report
// to `path`, and a trace to `path`.json. Throws Error, before `load`, if they cannot be written. `rates` replace the
// tracer's.
std::unique_ptr<Executor> load_profiled(const std::string& path, const std::optional<Rates>& rates,
                                        std::unique_ptr<Backend> backend, std::unique_ptr<Tracer> tracer, Load load);

}  // namespace quire::profile
