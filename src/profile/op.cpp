#include "profile/op.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace quire::profile {
namespace {

// Reads or writes each tensor once. Scales and other small vectors are left out.
template <class... Tensors>
Op moving(std::string_view name, const Tensors&... tensors) {
  return {.name = {name}, .bytes = static_cast<double>((int64_t{0} + ... + tensors.bytes()))};
}

double matrix_bytes(const LayerDesc& layer) {
  double each = layer.weights == WeightFormat::wide ? size_of(layer.dtype) : 1;
  if (layer.weights == WeightFormat::int4) each = 0.5;
  if (const Groups& groups = layer.groups; groups.size > 0) {
    each += (size_of(groups.scale_type) + (groups.zeros ? 1 : 0)) / static_cast<double>(groups.size);
  }
  return each * static_cast<double>(layer.outputs * layer.inputs);
}

Op product(std::string_view name, const Tensor& in, const PackedWeight& weight, const Tensor& out) {
  const LayerDesc& layer = weight.choice.layer;
  Op op = moving(name, in, out);
  op.name = {name, layer.outputs, layer.inputs};
  op.bytes += matrix_bytes(layer);
  op.flops = 2 * static_cast<double>(layer.outputs * layer.inputs * in.rows);
  op.fp8 = is_fp8(in.dtype);
  return op;
}

// A token's keys and values in one layer.
double cached_bytes(const AttentionDesc& layer) {
  return 2.0 * layer.kv_heads * layer.head_size * size_of(layer.cache_dtype);
}

}  // namespace

std::string format_as(const OpName& name) {
  return name.outputs == 0 ? std::string(name.op) : fmt::format("{} {}x{}", name.op, name.outputs, name.inputs);
}

AttentionWork attention_work(std::span<const Work> step, int window) {
  // What the first `length` tokens of a sequence see, all together.
  const auto pairs = [window](double length) {
    const double full = window == 0 ? length : std::min<double>(length, window);
    return full * (full + 1) / 2 + (length - full) * full;
  };
  AttentionWork sum;
  for (const Work& work : step) {
    sum.keys += window == 0 ? work.length_bound : std::min(work.length_bound, window + work.tokens - 1);
    sum.pairs += pairs(work.length_bound) - pairs(work.length_bound - work.tokens);
  }
  return sum;
}

Op describe(const ScatterArgs& /*args*/) { return moving("scatter"); }
Op describe(const GatherInputsArgs& /*args*/) { return moving("gather_inputs"); }
Op describe(const TakeRowsArgs& args) { return moving("take_rows", args.out, args.out); }
Op describe(const QuantizeArgs& args) { return moving("quantize", args.in, args.out.values); }
Op describe(const LinearArgs& args) { return product("linear", args.in.values, *args.weight, args.out); }
Op describe(const SiluMulArgs& args) { return moving("silu_mul", args.in, args.out.values); }
Op describe(const ActivateArgs& args) { return moving("activate", args.in, args.out.values); }
Op describe(const CapLogitsArgs& args) { return moving("cap_logits", args.logits, args.logits); }
Op describe(const PlanAttentionArgs& /*args*/) { return moving("plan_attention"); }
Op describe(const AdjustLogitsArgs& args) { return moving("adjust_logits", args.logits, args.adjusted); }
Op describe(const SampleArgs& args) { return moving("sample", args.logits); }
Op describe(const ScoreArgs& args) { return moving("score", args.logits); }

Op describe(const AddNormArgs& args) {
  return moving("add_norm", args.delta, args.residual, args.delta ? args.residual : Tensor(), args.out.values);
}

Op describe(const GatedLinearArgs& args) {
  return product("gated_linear", args.in.values, *args.weight, args.out.values);
}

// Counts the experts that the tokens would reach if they picked at random.
Op describe(const ExpertsArgs& args) {
  const LayerDesc& up = args.up->choice.layer;
  const LayerDesc& down = args.down->choice.layer;
  const auto tokens = static_cast<double>(args.in.rows);
  const double reached = up.experts * (1 - std::pow(1 - 1.0 * args.top_k / up.experts, tokens));
  Op op = moving("experts", args.in, args.logits, args.out);
  op.name = {"experts", down.inputs, up.inputs};
  op.bytes += reached * (matrix_bytes(up) + matrix_bytes(down));
  op.flops = 2 * tokens * args.top_k * static_cast<double>(up.outputs * up.inputs + down.outputs * down.inputs);
  op.fp8 = args.up->choice.input.kind != ActFormat::wide;
  return op;
}

Op describe(const RopeStoreArgs& args) {
  Op op = moving("rope_store", args.qkv, args.q);
  op.bytes += args.batch.tokens * cached_bytes(args.layer);
  return op;
}

Op describe(const AttendArgs& args) {
  Op op = moving("attend", args.q, args.out.values);
  op.fp8 = args.layer.fp8_queries;
  op.key_bytes = cached_bytes(args.layer);
  op.pair_flops = 4.0 * args.layer.heads * args.layer.head_size;
  op.window = args.layer.window;
  return op;
}

}  // namespace quire::profile
