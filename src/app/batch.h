#pragma once

#include <optional>
#include <string>

#include "app/serve.h"

namespace quire {

struct BatchOptions {
  ServeOptions serve;
  std::string input;
  std::string output;
  std::optional<int> max_inflight;
};

// Answers each line of the input, in OpenAI's batch format, with a line of the output. A line that fails gets an error
// there. Throws Error only if a file or the engine fails.
void run_batch(const BatchOptions& options);

}  // namespace quire
