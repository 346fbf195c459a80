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

HWY_INLINE Vec inverse_root_mean(Vec squares, int64_t count, float eps) {
  const float mean = hn::ReduceSum(kF32, squares) / static_cast<float>(count);
  return hn::Div(splat(1), hn::Sqrt(splat(mean + eps)));
}

HWY_INLINE Vec rms_factor(Array in, float eps, int64_t count) {
  Vec squares = hn::Zero(kF32);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = in.load(i, count);
    squares = hn::MulAdd(value, value, squares);
  }
  return inverse_root_mean(squares, count, eps);
}

inline void rms_norm(Array in, const float* weight, float eps, Array out, int64_t count) {
  const Vec factor = rms_factor(in, eps, count);
  for (int64_t i = 0; i < count; i += kLanes) {
    out.store(i, count, hn::Mul(hn::Mul(in.load(i, count), factor), Array(weight).load(i, count)));
  }
}

inline void layer_norm(Array in, Array weight, Array bias, float eps, Array out, int64_t count) {
  Vec sum = hn::Zero(kF32);
  for (int64_t i = 0; i < count; i += kLanes) sum = hn::Add(sum, in.load(i, count));
  const Vec mean = splat(hn::ReduceSum(kF32, sum) / static_cast<float>(count));
  Vec squares = hn::Zero(kF32);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = hn::IfThenElseZero(hn::FirstN(kF32, lesser(count - i, kLanes)), hn::Sub(in.load(i, count), mean));
    squares = hn::MulAdd(value, value, squares);
  }
  const Vec factor = inverse_root_mean(squares, count, eps);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = hn::Mul(hn::Sub(in.load(i, count), mean), factor);
    out.store(i, count, hn::MulAdd(value, weight.load(i, count), bias.load(i, count)));
  }
}

inline void add_norm(const AddNormArgs& args, int64_t token, const Tensor& out) {
  const int64_t width = args.residual.cols;
  const Array residual(args.residual, token);
  if (args.delta.data) {
    const Array delta(args.delta, token);
    const Vec factor = args.delta_weight ? rms_factor(delta, args.eps, width) : splat(1);
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec value = delta.load(i, width);
      if (args.delta_weight) value = hn::Mul(hn::Mul(value, factor), Array(args.delta_weight).load(i, width));
      residual.store(i, width, hn::Add(residual.load(i, width), value));
    }
  }
  if (args.bias) return layer_norm(residual, Array(args.weight), Array(args.bias), args.eps, Array(out, token), width);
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

HWY_INLINE Vec apply(Nonlinearity function, Vec x) {
  if (function == Nonlinearity::silu) return silu(x);
  if (function == Nonlinearity::relu) return hn::IfThenZeroElse(hn::Lt(x, splat(0)), x);
  if (function == Nonlinearity::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel. The factor is 2 sqrt(2 / pi).
    const Vec doubled = hn::Mul(hn::Mul(x, splat(1.59576912F)), hn::MulAdd(hn::Mul(x, x), splat(0.044715F), splat(1)));
    return hn::Mul(x, sigmoid(doubled));
  }
  float lanes[kLanes];
  hn::StoreU(x, kF32, lanes);
  for (float& value : lanes) value *= __builtin_erfcf(value * -0.70710678F) / 2;
  return hn::LoadU(kF32, lanes);
}

inline void activate(const ActivateArgs& args, int64_t token, const Tensor& out) {
  const int64_t width = out.cols;
  const Array in(args.in, token);
  const Array result(out, token);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec value = apply(args.function, in.load(i, width));
    result.store(i, width, args.gated ? hn::Mul(value, in.from(width).load(i, width)) : value);
  }
}

inline void cap_logits(const CapLogitsArgs& args, int64_t row) {
  const int64_t count = args.logits.cols;
  const Array logits(args.logits, row);
  const Vec cap = splat(args.cap);
  for (int64_t i = 0; i < count; i += kLanes)
    logits.store(i, count, hn::Mul(cap, tanh(hn::Div(logits.load(i, count), cap))));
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
