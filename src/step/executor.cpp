#include "step/executor.h"

namespace quire {

Executor::~Executor() = default;

}  // namespace quire
