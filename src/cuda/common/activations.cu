// The kernels that make a linear layer's input, a token at a time, in the format that it asked for.
#include "cuda/common/device.cuh"
#include "cuda/common/kernels.h"

namespace quire::cuda::QUIRE_TIER {
namespace {

// Weights come this way too, and must round as on the CPU: hence a true division.
__device__ void store_scaled(const Activation& out, int64_t index, Vec v, float scale) {
  for (float& value : v.values) value /= scale;
  store(out.values.data, index, DType::e4m3, v);
}

__device__ float largest_of(const Vec& v, float largest) {
  for (const float value : v.values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

// `write_row` for fp8_group. A group is held by neighbouring lanes, and those past the row's end take part with zeros.
template <class Produce>
__device__ void write_groups(const Activation& out, Produce produce) {
  constexpr int kLanes = kScaleGroup / kVec;
  const int vecs = static_cast<int>(out.values.cols / kVec);
  float* scales = out.scales + int64_t{blockIdx.x} * ceil_div(vecs, kLanes);
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < round_up(vecs, kWarp); i += gridDim.y * blockDim.x) {
    const Vec v = i < vecs ? produce(i) : Vec{};
    const float scale = lane_reduce(largest_of(v, kMinAmax), Max(), kLanes) / kE4m3Max;
    if (i < vecs) {
      if (i % kLanes == 0) scales[i / kLanes] = scale;
      store_scaled(out, int64_t{blockIdx.x} * vecs + i, v, scale);
    }
  }
}

// Writes token blockIdx.x of `out` from `produce(i)`, its i-th Vec. A row may be shared among gridDim.y blocks, unless
// it has a scale of its own. That takes two passes, and calling `produce` twice is cheaper than storing what it gave.
template <class Produce>
__device__ void write_row(const Activation& out, Produce produce) {
  if (out.format.kind == ActFormat::fp8_group) return write_groups(out, produce);
  const int vecs = static_cast<int>(out.values.cols / kVec);
  const int64_t row = int64_t{blockIdx.x} * vecs;
  if (out.format.kind != ActFormat::fp8_token) {
    const float factor = 1 / out.format.scale;
    for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < vecs; i += gridDim.y * blockDim.x) {
      store(out.values.data, row + i, out.values.dtype, produce(i), factor);
    }
    return;
  }

  float largest = kMinAmax;
  for (int i = threadIdx.x; i < vecs; i += blockDim.x) largest = largest_of(produce(i), largest);
  const float scale = block_reduce(largest, Max(), 0.0F) / kE4m3Max;
  if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;
  for (int i = threadIdx.x; i < vecs; i += blockDim.x) store_scaled(out, row + i, produce(i), scale);
}

__global__ void __launch_bounds__(kMaxThreads) quantize_kernel(QuantizeArgs args) {
  let_next_start();
  await_previous();
  const Tensor& in = args.in;
  const int64_t row = blockIdx.x * (in.cols / kVec);
  write_row(args.out, [&](int i) {
    return in.dtype == DType::f32 ? load(static_cast<const float*>(in.data), row + i)
                                  : load(in.data, row + i, in.dtype);
  });
}

__global__ void __launch_bounds__(kMaxThreads) add_norm_kernel(AddNormArgs args) {
  let_next_start();
  const DType type = args.residual.dtype;
  const int vecs = static_cast<int>(args.residual.cols / kVec);
  const int own = threadIdx.x;
  uint4* residual = static_cast<uint4*>(args.residual.data) + int64_t{blockIdx.x} * vecs;

  // A thread's first Vec, which is mostly its only one, and its weights stay in registers across the reduction.
  const Vec own_weights = load(args.weight, min(own, vecs - 1));
  await_previous();
  uint4 own_bits{};
  float squares = 0;
  for (int i = own; i < vecs; i += blockDim.x) {
    uint4 bits = residual[i];
    if (args.delta.data) {
      Vec sum = load(args.delta.data, int64_t{blockIdx.x} * vecs + i, type);
      const Vec before = unpack(bits, type);
      for (int c = 0; c < kVec; ++c) sum[c] += before[c];
      residual[i] = bits = pack(sum, type);
    }
    squares += sum_of_squares(unpack(bits, type));
    if (i == own) own_bits = bits;
  }
  const float factor = rsqrtf(block_reduce(squares, Sum(), 0.0F) / static_cast<float>(args.residual.cols) + args.eps);

  write_row(args.out, [&](int i) {
    Vec v = unpack(i == own ? own_bits : residual[i], type);
    const Vec weights = i == own ? own_weights : load(args.weight, i);
    for (int c = 0; c < kVec; ++c) v[c] = v[c] * factor * weights[c];
    return v;
  });
}

__global__ void __launch_bounds__(kMaxThreads) silu_mul_kernel(SiluMulArgs args) {
  let_next_start();
  await_previous();
  const int64_t vecs = args.out.values.cols / kVec;
  const int64_t row = 2 * vecs * blockIdx.x;
  write_row(args.out, [&](int i) {
    const Vec gate = load(args.in.data, row + i, args.in.dtype);
    Vec v = load(args.in.data, row + vecs + i, args.in.dtype);
    for (int c = 0; c < kVec; ++c) v[c] *= __fdividef(gate[c], 1 + __expf(-gate[c]));
    return v;
  });
}

// For a kernel whose only reduction over a row, if any, is `write_row`'s.
Grid spread(const Activation& out) {
  constexpr int64_t kThreads = 256;
  const int64_t vecs = out.values.cols / kVec;
  if (out.format.kind == ActFormat::fp8_token) return {dim3(out.values.rows), threads_for(vecs), 0, kStartsEarly};
  return {dim3(out.values.rows, ceil_div(vecs, kThreads)), threads_for(vecs, kThreads), 0, kStartsEarly};
}

}  // namespace

void launch(const QuantizeArgs& args, cudaStream_t stream) {
  run("launching quantize", quantize_kernel, spread(args.out), stream, args);
}

void launch(const AddNormArgs& args, cudaStream_t stream) {
  const Grid grid{dim3(args.residual.rows), threads_for(args.residual.cols / kVec), 0, kStartsEarly};
  run("launching add_norm", add_norm_kernel, grid, stream, args);
}

void launch(const SiluMulArgs& args, cudaStream_t stream) {
  run("launching silu_mul", silu_mul_kernel, spread(args.out), stream, args);
}

}  // namespace quire::cuda::QUIRE_TIER
