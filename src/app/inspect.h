#pragma once

#include "app/serve.h"

namespace quire {

struct InspectOptions {
  ServeOptions serve;
};

// Goes through the start of `serve` without its weights and its port, and prints what it would choose. Throws the Error
// that `serve` would.
void inspect(const InspectOptions& options);

}  // namespace quire
