#include <algorithm>
#include <cstdint>

#include "cuda/runtime.h"
#include "read_bandwidth.h"

namespace quire {
namespace {

constexpr int64_t kCount = (int64_t{4} << 30) / sizeof(uint4);
constexpr int kThreads = 512;
constexpr int kInFlight = 8;  // loads of a thread

__global__ void __launch_bounds__(kThreads) fill_kernel(uint4* data) {
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t square = i * i;
  data[i] = {i * 0x9e3779b9U, square * 0x85ebca6bU, (square + i) * 0xc2b2ae35U, (square ^ i) * 0x27d4eb2fU};
}

__global__ void __launch_bounds__(kThreads) read_kernel(uint4* data) {
  constexpr int64_t kChunk = int64_t{kThreads} * kInFlight;
  uint32_t sum = 0;
  for (int64_t first = blockIdx.x * kChunk + threadIdx.x; first < kCount; first += gridDim.x * kChunk) {
    uint4 words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) words[i] = __ldcs(data + first + int64_t{i} * kThreads);
#pragma unroll
    for (const uint4& w : words) sum += w.x ^ w.y ^ w.z ^ w.w;
  }
  if (sum == 1) data->x = sum;  // next to never, but the compiler must keep the loads
}

void launch(void (*kernel)(uint4*), int blocks, uint4* data) {
  void* arguments[] = {static_cast<void*>(&data)};
  cuda::check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, kThreads, arguments, 0, nullptr),
              "launching a kernel");
}

}  // namespace

double read_bandwidth() {
  using cuda::check;
  void* memory = nullptr;
  check(cudaMalloc(&memory, kCount * sizeof(uint4)), "allocating memory");
  const cuda::Owned<void*, cudaFree> owner(memory);
  auto* data = static_cast<uint4*>(memory);
  launch(fill_kernel, kCount / kThreads, data);

  const auto make_timer = [] {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "making an event");
    return cuda::Event(event);
  };
  const cuda::Event start = make_timer();
  const cuda::Event end = make_timer();
  int processors = 0;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0), "counting multiprocessors");
  double best = 0;
  for (const int blocks : {2 * processors, 4 * processors, 32 * processors, int{kCount / kThreads / kInFlight}}) {
    const auto read = [&] { launch(read_kernel, blocks, data); };
    constexpr int kReads = 8;
    read();
    check(cudaEventRecord(start.get()), "recording an event");
    for (int i = 0; i < kReads; ++i) read();
    check(cudaEventRecord(end.get()), "recording an event");
    check(cudaEventSynchronize(end.get()), "reading memory");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "reading a timer");
    best = std::max(best, double{kReads * kCount * sizeof(uint4)} / milliseconds / 1e9);
  }
  return best;
}

}  // namespace quire
