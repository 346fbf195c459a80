#pragma once

#include "cpu/simd/vector.h"

// Kernels that pass along one row.
namespace quire::cpu::QUIRE_ISA {

inline void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  const Array in(from, from_type);
  const Array out(to, to_type);
  for (int64_t i = 0; i < count; i += kLanes) out.store(i, count, in.load(i, count));
}

inline float quantize(const void* from, DType from_type, ActFormat format, void* to, int64_t count) {
  const Array in(from, from_type);
  float scale = format.scale;
  if (format.kind != ActFormat::fp8_static) {
    Vec peak = splat(kMinAmax);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec magnitude = hn::Abs(in.load(i, count));
      peak = hn::IfThenElse(hn::Gt(magnitude, peak), magnitude, peak);
    }
    scale = hn::ReduceMax(kF32, peak) / kE4m3Max;
  }
  const Array out(to, DType::e4m3);
  for (int64_t i = 0; i < count; i += kLanes) out.store(i, count, hn::Div(in.load(i, count), splat(scale)));
  return scale;
}

inline void rms_norm(Array in, const float* weight, float eps, Array out, int64_t count) {
  Vec squares = hn::Zero(kF32);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = in.load(i, count);
    squares = hn::MulAdd(value, value, squares);
  }
  const float mean = hn::ReduceSum(kF32, squares) / static_cast<float>(count);
  const Vec factor = hn::Div(splat(1), hn::Sqrt(splat(mean + eps)));
  for (int64_t i = 0; i < count; i += kLanes) {
    out.store(i, count, hn::Mul(hn::Mul(in.load(i, count), factor), Array(weight).load(i, count)));
  }
}

inline void add_norm(const AddNormArgs& args, int64_t token, const Tensor& out) {
  const int64_t width = args.residual.cols;
  const Array residual(args.residual, token);
  if (args.delta.data) {
    const Array delta(args.delta, token);
    for (int64_t i = 0; i < width; i += kLanes) {
      residual.store(i, width, hn::Add(residual.load(i, width), delta.load(i, width)));
    }
  }
  rms_norm(residual, args.weight, args.eps, Array(out, token), width);
}

inline void silu_mul(const SiluMulArgs& args, int64_t token, const Tensor& out) {
  const int64_t width = args.in.cols / 2;
  const Array gates(args.in, token);
  const Array ups = gates.from(width);
  const Array result(out, token);
  for (int64_t i = 0; i < width; i += kLanes) {
    result.store(i, width, hn::Mul(silu(gates.load(i, width)), ups.load(i, width)));
  }
}

inline float largest(const float* values, int64_t count) {
  Vec peak = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = hn::LoadNOr(peak, kF32, values + i, lesser(count - i, kLanes));
    if (!hn::AllFalse(kF32, hn::IsNaN(value))) return __builtin_nanf("");
    peak = hn::Max(peak, value);
  }
  return hn::ReduceMax(kF32, peak);
}

inline double sum_exp(const float* values, int64_t count, float peak, float temperature) {
  constexpr int64_t kRun = 256;  // short, so that float32 does not lose a long tail of small terms
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vec sum = hn::Zero(kF32);
    for (int64_t i = first; i < lesser(first + kRun, count); i += kLanes) {
      const Vec value = hn::LoadNOr(splat(-kInfinity), kF32, values + i, lesser(count - i, kLanes));
      sum = hn::Add(sum, exp_negative(hn::Div(hn::Sub(value, splat(peak)), splat(temperature))));
    }
    total += hn::ReduceSum(kF32, sum);
  }
  return total;
}

}  // namespace quire::cpu::QUIRE_ISA
