#include "cuda/common/device.cuh"
#include "cuda/int8/repack.h"

namespace quire::cuda {
namespace {

constexpr int kThreads = 256;

// A block for each output.
__global__ void __launch_bounds__(kThreads) repack_kernel(Int8Repack args) {
  const int64_t output = blockIdx.x;
  const bool by_rows = args.packing == Packing::rows || args.packing == Packing::bytes;
  int sum = 0;
  for (int place = threadIdx.x; place < args.depth; place += kThreads) {
    int8_t value = 0;
    if (place < args.inputs) {
      const int64_t input = args.order ? args.order[place] : place;
      const uint8_t byte =
          args.stored[by_rows ? output * args.inputs + input : (input / 4 * args.outputs + output) * 4 + input % 4];
      value = static_cast<int8_t>(args.packing == Packing::bytes ? byte : byte - 128);
    }
    args.rows[output * args.depth + place] = value;
    sum += value;
  }
  sum = block_reduce(sum, Sum(), 0);
  if (threadIdx.x == 0) args.row_sums[output] = sum;
}

}  // namespace

void launch(const Int8Repack& args, cudaStream_t stream) {
  run("repacking INT8 weights", repack_kernel, {dim3(args.outputs), kThreads}, stream, args);
}

}  // namespace quire::cuda
