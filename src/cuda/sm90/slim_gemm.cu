// A block has 8 outputs of 4 tokens. It is launched early and waits with its weights in registers, so that all that
// remains is one trip to L2 for the tokens.
//
// A warp takes runs of 64 inputs. Half of its lanes hold each half of a run, for 4 tokens and twice 4 outputs, and the
// sums that pair one half's weights with the other's tokens are not used.
#include <algorithm>

#include "cuda/common/carveout.cuh"
#include "cuda/common/device.cuh"
#include "cuda/sm80/ptx.cuh"
#include "cuda/sm90/slim_gemm.h"

namespace quire::cuda::sm90 {
namespace {

constexpr int kTokens = 4;
constexpr int kOutputs = 8;
constexpr int kRunVecs = 8;
constexpr int kHeldRuns = 4;  // by a warp at once
constexpr int kMostWarps = 16;

template <DType kType>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1) slim_kernel(const __grid_constant__ DenseGemm gemm) {
  __shared__ float parts[2 * kMostWarps][kTokens][kOutputs];
  let_next_start();
  const int warp = warp_number();
  const int warps = static_cast<int>(blockDim.x / kWarp);
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int half = lane / 16;
  const int own_row = lane / 4 % 4;
  const int first_output = static_cast<int>(blockIdx.x) * kOutputs;
  const int first_token = static_cast<int>(blockIdx.y) * kTokens;
  const int vecs = gemm.inputs / kVec;
  const auto read = [&](const void* matrix, int row, int rows, int run) {
    const int vec = run * kRunVecs + 4 * half + lane % 4;
    return vec < vecs && row < rows ? __ldcg(static_cast<const uint4*>(matrix) + (row * vecs + vec)) : uint4{};
  };

  float sums[4] = {};
#pragma unroll 1
  for (int run = warp * kHeldRuns; run * kRunVecs < vecs; run += warps * kHeldRuns) {
    uint4 low[kHeldRuns];
    uint4 high[kHeldRuns];
    uint4 in[kHeldRuns];
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      low[i] = read(gemm.weights, first_output + own_row, gemm.outputs, run + i);
      high[i] = read(gemm.weights, first_output + own_row + 4, gemm.outputs, run + i);
    }
    await_previous();
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) in[i] = read(gemm.in, first_token + own_row, gemm.tokens, run + i);
    __syncwarp();  // or the compiler starts on the first load before it issues the last
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      sm80::mma<kType>(sums, {low[i].x, high[i].x, low[i].y, high[i].y}, {in[i].x, in[i].y});
      sm80::mma<kType>(sums, {low[i].z, high[i].z, low[i].w, high[i].w}, {in[i].z, in[i].w});
    }
  }
  if (lane % 4 / 2 == half) {
#pragma unroll
    for (int i = 0; i < 4; ++i) parts[2 * warp + half][lane % 2 * 2 + i % 2][own_row + i / 2 * 4] = sums[i];
  }
  __syncthreads();

  const int token = first_token + lane / kOutputs;
  const int output = first_output + lane % kOutputs;
  if (warp != 0 || token >= gemm.tokens || output >= gemm.outputs) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 2 * kMostWarps; ++i) sum += i < 2 * warps ? parts[i][lane / kOutputs][lane % kOutputs] : 0;
  static_cast<float*>(gemm.out)[token * gemm.outputs + output] = sum;
}

template <DType kType>
void launch_typed(const DenseGemm& gemm, cudaStream_t stream) {
  const int64_t warps = std::min(kMostWarps, ceil_div(gemm.inputs, kHeldRuns * kRunVecs * kVec));
  const Grid grid{dim3(ceil_div(gemm.outputs, kOutputs), ceil_div(gemm.tokens, kTokens)), warps * kWarp, 0, true};
  prefer_shared_bytes<slim_kernel<kType>, 0>();
  run("launching a slim product", slim_kernel<kType>, grid, stream, gemm);
}

}  // namespace

void launch_slim(const DenseGemm& gemm, cudaStream_t stream) {
  gemm.type == DType::bf16 ? launch_typed<DType::bf16>(gemm, stream) : launch_typed<DType::f16>(gemm, stream);
}

}  // namespace quire::cuda::sm90
