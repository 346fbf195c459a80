#pragma once

#include <memory>

#include "backend/backend.h"

namespace quire::cuda {

struct Options {
  bool sm90 = true;  // false keeps a Hopper GPU to the kernels that the others run, to test those
};

// Whether this build has CUDA and the machine has an NVIDIA GPU. One that cannot be used, say for an old driver,
// counts: `make_backend` then gives the reason, so that nobody lands on the CPU unawares.
bool available();

// On the first visible GPU. Throws Error with the remedy if there is none, or the driver or a library is missing.
std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace quire::cuda
