// The kernels that make a linear layer's input, a token at a time, in the format that it asked for.
#include <numbers>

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

// A thread's Vecs of a row: `for_each(handle)` calls handle(i, v) with the i-th. Whole warps go round together, and
// lanes past the row's end get zeros. This one is for a row that is shared among gridDim.y blocks, and calls
// `produce(i)` anew in each pass, which is cheaper than storing what it gave.
template <class Produce>
__device__ auto produced(int vecs, Produce produce) {
  return [=](auto handle) {
    for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < round_up(vecs, kWarp); i += gridDim.y * blockDim.x) {
      handle(i, i < vecs ? produce(i) : Vec{});
    }
  };
}

// Writes token blockIdx.x of `out`. A row with a scale of its own takes two passes, and must have a single block.
template <class ForEach>
__device__ void write_row(const Activation& out, ForEach for_each) {
  const int vecs = static_cast<int>(out.values.cols / kVec);
  const int64_t row = int64_t{blockIdx.x} * vecs;
  if (out.format.kind == ActFormat::fp8_group) {
    constexpr int kLanes = kScaleGroup / kVec;
    float* scales = out.scales + int64_t{blockIdx.x} * ceil_div(vecs, kLanes);
    for_each([&](int i, const Vec& v) {
      const float scale = lane_reduce(largest_of(v, kMinAmax), Max(), kLanes) / kE4m3Max;
      if (i < vecs && i % kLanes == 0) scales[i / kLanes] = scale;
      if (i < vecs) store_scaled(out, row + i, v, scale);
    });
  } else if (out.format.kind == ActFormat::fp8_token) {
    float largest = kMinAmax;
    for_each([&](int, const Vec& v) { largest = largest_of(v, largest); });
    const float scale = block_reduce(largest, Max(), 0.0F) / kE4m3Max;
    if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;
    for_each([&](int i, const Vec& v) {
      if (i < vecs) store_scaled(out, row + i, v, scale);
    });
  } else {
    const float factor = 1 / out.format.scale;
    for_each([&](int i, const Vec& v) {
      if (i < vecs) store(out.values.data, row + i, out.values.dtype, v, factor);
    });
  }
}

__global__ void __launch_bounds__(kMaxThreads) quantize_kernel(QuantizeArgs args) {
  let_next_start();
  await_previous();
  const Tensor& in = args.in;
  const int vecs = static_cast<int>(in.cols / kVec);
  const int64_t row = int64_t{blockIdx.x} * vecs;
  write_row(args.out, produced(vecs, [&](int i) {
              return in.dtype == DType::f32 ? load(static_cast<const float*>(in.data), row + i)
                                            : load(in.data, row + i, in.dtype);
            }));
}

// A thread holds several Vecs, so that enough loads are in flight to fill the memory's bus.
template <int kNormVecs>
__global__ void __launch_bounds__(kMaxThreads) add_norm_kernel(AddNormArgs args) {
  let_next_start();
  const DType type = args.residual.dtype;
  const int vecs = static_cast<int>(args.residual.cols / kVec);
  uint4* residual = static_cast<uint4*>(args.residual.data) + int64_t{blockIdx.x} * vecs;
  const uint4* delta = static_cast<const uint4*>(args.delta.data) + int64_t{blockIdx.x} * vecs;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int n = 0; n < kNormVecs; ++n) visit(n, static_cast<int>(n * blockDim.x + threadIdx.x));
  };

  Vec values[kNormVecs];
  each([&](int n, int i) { values[n] = load(args.weight, min(i, vecs - 1)); });
  await_previous();
  uint4 bits[kNormVecs];
  uint4 added[kNormVecs];
  each([&](int n, int i) {
    bits[n] = i < vecs ? residual[i] : uint4{};
    added[n] = i < vecs && args.delta.data ? delta[i] : uint4{};
  });
  float squares = 0;
  each([&](int n, int i) {
    if (args.delta.data) {
      Vec sum = unpack(added[n], type);
      const Vec before = unpack(bits[n], type);
      for (int c = 0; c < kVec; ++c) sum[c] += before[c];
      bits[n] = pack(sum, type);
      if (i < vecs) residual[i] = bits[n];
    }
    const Vec v = unpack(bits[n], type);
    squares += sum_of_squares(v);
    for (int c = 0; c < kVec; ++c) values[n][c] *= v[c];
  });
  const float factor = rsqrtf(block_reduce(squares, Sum(), 0.0F) / static_cast<float>(args.residual.cols) + args.eps);
  for (Vec& v : values) {
    for (float& value : v.values) value *= factor;
  }
  write_row(args.out, [&](auto handle) { each([&](int n, int i) { handle(i, values[n]); }); });
}

// With a norm on the delta, or as a LayerNorm. Three sets of weights would not fit in registers, so they wait in L2.
template <int kNormVecs>
__global__ void __launch_bounds__(kMaxThreads) add_any_norm_kernel(AddNormArgs args) {
  let_next_start();
  const DType type = args.residual.dtype;
  const int vecs = static_cast<int>(args.residual.cols / kVec);
  uint4* residual = static_cast<uint4*>(args.residual.data) + int64_t{blockIdx.x} * vecs;
  const uint4* delta = static_cast<const uint4*>(args.delta.data) + int64_t{blockIdx.x} * vecs;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int n = 0; n < kNormVecs; ++n) visit(n, static_cast<int>(n * blockDim.x + threadIdx.x));
  };
  const auto row_mean = [&](const uint4(&row)[kNormVecs], auto term) {
    float sum = 0;
    each([&](int n, int i) {
      const Vec v = unpack(row[n], type);
      for (const float value : v.values) sum += i < vecs ? term(value) : 0;
    });
    return block_reduce(sum, Sum(), 0.0F) / static_cast<float>(args.residual.cols);
  };
  const auto inverse_deviation = [&](const uint4(&row)[kNormVecs], float mean) {
    return rsqrtf(row_mean(row, [=](float x) { return (x - mean) * (x - mean); }) + args.eps);
  };

  if (blockIdx.x == 0 && threadIdx.x == 0) {
    for (const float* weights : {args.delta_weight, args.weight, args.bias}) {
      if (weights) prefetch(weights, vecs * int{sizeof(Vec)});
    }
  }
  await_previous();
  uint4 bits[kNormVecs];
  uint4 added[kNormVecs];
  each([&](int n, int i) {
    bits[n] = i < vecs ? residual[i] : uint4{};
    added[n] = i < vecs && args.delta.data ? delta[i] : uint4{};
  });
  if (args.delta.data) {
    const float factor = args.delta_weight ? inverse_deviation(added, 0) : 1;
    each([&](int n, int i) {
      Vec sum = unpack(added[n], type);
      if (args.delta_weight) {
        const Vec weights = load(args.delta_weight, min(i, vecs - 1));
        for (int c = 0; c < kVec; ++c) sum[c] *= factor * weights[c];
      }
      const Vec before = unpack(bits[n], type);
      for (int c = 0; c < kVec; ++c) sum[c] += before[c];
      bits[n] = pack(sum, type);
      if (i < vecs) residual[i] = bits[n];
    });
  }

  const float mean = args.bias ? row_mean(bits, [](float x) { return x; }) : 0;
  const float factor = inverse_deviation(bits, mean);
  write_row(args.out, [&](auto handle) {
    each([&](int n, int i) {
      const Vec weights = i < vecs ? load(args.weight, i) : Vec{};
      Vec v = i < vecs && args.bias ? load(args.bias, i) : Vec{};
      const Vec x = unpack(bits[n], type);
      for (int c = 0; c < kVec; ++c) v[c] += (x[c] - mean) * factor * weights[c];
      handle(i, v);
    });
  });
}

__global__ void __launch_bounds__(kMaxThreads) silu_mul_kernel(SiluMulArgs args) {
  let_next_start();
  await_previous();
  const int vecs = static_cast<int>(args.out.values.cols / kVec);
  const int64_t row = int64_t{2} * vecs * blockIdx.x;
  write_row(args.out, produced(vecs, [&](int i) {
              const Vec gate = load(args.in.data, row + i, args.in.dtype);
              Vec v = load(args.in.data, row + vecs + i, args.in.dtype);
              for (int c = 0; c < kVec; ++c) v[c] *= __fdividef(gate[c], 1 + __expf(-gate[c]));
              return v;
            }));
}

__device__ float apply(Nonlinearity function, float x) {
  if (function == Nonlinearity::relu) return x < 0 ? 0 : x;
  if (function == Nonlinearity::gelu) return x * erfcf(x * (-std::numbers::sqrt2_v<float> / 2)) / 2;
  // (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel. The factor is 2 sqrt(2 / pi).
  const float logit = function == Nonlinearity::silu ? x : 1.59576912F * x * fmaf(0.044715F * x, x, 1);
  return __fdividef(x, 1 + __expf(-logit));
}

__global__ void __launch_bounds__(kMaxThreads) activate_kernel(ActivateArgs args) {
  let_next_start();
  await_previous();
  const int vecs = static_cast<int>(args.out.values.cols / kVec);
  const int64_t row = args.in.cols / kVec * blockIdx.x;
  write_row(args.out, produced(vecs, [&](int i) {
              Vec v = load(args.in.data, row + i, args.in.dtype);
              const Vec up = load(args.in.data, row + (args.gated ? vecs : 0) + i, args.in.dtype);
              for (int c = 0; c < kVec; ++c) v[c] = apply(args.function, v[c]) * (args.gated ? up[c] : 1);
              return v;
            }));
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
  const int64_t vecs = args.residual.cols / kVec;
  const int held = vecs <= int64_t{2} * kMaxThreads ? 2 : 4;  // 32,768 channels are more than any model has
  const Grid grid{dim3(args.residual.rows), round_up(ceil_div(vecs, held), kWarp), 0, kStartsEarly};
  auto* kernel = held == 2 ? add_norm_kernel<2> : add_norm_kernel<4>;
  if (args.bias || args.delta_weight) kernel = held == 2 ? add_any_norm_kernel<2> : add_any_norm_kernel<4>;
  run("launching add_norm", kernel, grid, stream, args);
}

void launch(const SiluMulArgs& args, cudaStream_t stream) {
  run("launching silu_mul", silu_mul_kernel, spread(args.out), stream, args);
}

void launch(const ActivateArgs& args, cudaStream_t stream) {
  run("launching activate", activate_kernel, spread(args.out), stream, args);
}

}  // namespace quire::cuda::QUIRE_TIER
