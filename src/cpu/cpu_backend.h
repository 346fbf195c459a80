#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

// The CPU back end. Its ops have ended when they return, and the order of every sum is fixed, so a token's results do
// not depend on its batch or on the number of threads.
namespace quire::cpu {

struct Options {
  int threads = 0;              // 0: `available_cores()`
  std::string instruction_set;  // one of `instruction_sets()`; empty: the best
};

// The instruction sets that this build has kernels for and this machine can run, best first.
std::vector<std::string> instruction_sets();

std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace quire::cpu
