#include "cuda/runtime.h"

#include "base/error.h"

namespace quire::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch's check would report this one again
  fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return Stream(stream);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  return Event(event);
}

void launch_kernel(const char* doing, const void* kernel, const Grid& grid, cudaStream_t stream, void** arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), grid.shared_bytes, stream, attributes, 0};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (grid.early) add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  if (grid.cluster > 1)
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  check(cudaLaunchKernelExC(&config, kernel, arguments), doing);
}

}  // namespace quire::cuda
