// Stands in for the whole folder in a build without nvcc.
#include "base/error.h"
#include "cuda/cuda_backend.h"

namespace quire::cuda {

bool available() { return false; }

std::unique_ptr<Backend> make_backend(const Options&) {
  fail("this build of Quire has no CUDA back end: build it again with the CUDA 13 toolkit installed");
}

std::unique_ptr<Tracer> make_tracer(const DeviceInfo&) { fail("this build of Quire has no CUDA back end"); }

}  // namespace quire::cuda
