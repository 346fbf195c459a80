#include "layers/matrices.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/math.h"
#include "checkpoint/fnuz.h"

namespace quire {
namespace {

using Weights = QuantScheme::Weights;
using Input = QuantScheme::Input;

static_assert(QuantScheme::kBlock == kScaleGroup);

int64_t blocks(int64_t size) { return ceil_div(size, kScaleGroup); }

// The first of the names that is stored, or else the first of all.
std::string spelling(const Checkpoint& checkpoint, const std::string& module, std::initializer_list<const char*> ends) {
  for (const char* end : ends) {
    if (checkpoint.contains(module + end)) return module + end;
  }
  return module + *ends.begin();
}

// A module that is fused on disk has one scale in all, or one for each of its matrices.
std::vector<float> take_tensor_scales(Loader& loader, const std::string& name, int64_t matrices) {
  return loader.take_scales(name, loader.checkpoint().find(name).count() == matrices ? matrices : 1);
}

WeightFormat weight_format(Weights weights) {
  switch (weights) {
    case Weights::fp8_tensor: return WeightFormat::fp8_tensor;
    case Weights::fp8_channel: return WeightFormat::fp8_channel;
    case Weights::fp8_block: return WeightFormat::fp8_block;
    default: return WeightFormat::wide;
  }
}

ActFormat input_format(Input input, float scale) {
  switch (input) {
    case Input::static_tensor: return {ActFormat::fp8_static, scale};
    case Input::dynamic_token: return {ActFormat::fp8_token};
    case Input::dynamic_group: return {ActFormat::fp8_group};
    default: return {};
  }
}

}  // namespace

Tensor Matrices::take_fp8(const std::string& name, const Shape& shape, float& scale_factor) {
  Tensor values = loader_.take(name, shape, true);
  const Checkpoint& checkpoint = loader_.checkpoint();
  if (checkpoint.has_weights() && checkpoint.stored(name).dtype == kFnuzType && !loader_.precision().dry) {
    std::vector<uint8_t>& codes = converted_.emplace_back(values.count());
    scale_factor = fnuz_to_e4m3(name, {values.as<const uint8_t>(), codes.size()}, codes);
    values.data = codes.data();
  }
  return values;
}

void Matrices::add_integers(const std::string& module, const QuantScheme& scheme, const std::vector<int64_t>& outputs,
                            bool bias) {
  WeightPart part{.integers = integers_.emplace_back(loader_, module, scheme, outputs, inputs_).matrix()};
  if (bias) part.bias = loader_.take(module + ".bias", {part.outputs()});
  loader_.skip_zeros(module + ".bias");  // AutoGPTQ gives every module one
  parts_.push_back(std::move(part));
  schemes_.push_back(scheme);
}

void Matrices::add_stack(const std::string& name, int64_t outputs) {
  const Tensor stack = loader_.take(name, {experts_, outputs, inputs_});
  for (int expert = 0; expert < experts_; ++expert) parts_.push_back({stack.slice(expert * outputs, outputs)});
  schemes_.resize(parts_.size());
}

int64_t Matrices::outputs() const {
  int64_t rows = 0;
  for (const WeightPart& part : parts_) rows += part.outputs();
  return rows / std::max(experts_, 1);
}

bool Matrices::integers_fuse() const {
  if (integers_.size() != parts_.size()) return false;
  const int64_t height = outputs();
  int64_t row = 0;
  std::span<const int32_t> order;  // the expert's
  for (const IntegerModule& module : integers_) {
    if (row % height == 0) order = module.matrix().order;
    if (!module.same_format(integers_.front()) || !std::ranges::equal(module.matrix().order, order)) return false;
    row += module.matrix().outputs;
  }
  return true;
}

void Matrices::add(const std::string& module, QuantScheme scheme, const std::vector<int64_t>& outputs, bool bias) {
  const Checkpoint& checkpoint = loader_.checkpoint();
  const std::string stored = matrix_name(checkpoint, module);
  const bool packed = !stored.empty() && !stored.ends_with(".weight");
  if (scheme.weights == Weights::integer) {
    // Producers do not list every module that they leave alone, but a plain matrix cannot be mistaken.
    const bool plain = !stored.empty() && !packed && scheme.integers.layout != QuantScheme::Integers::Layout::bytes;
    if (!plain) return add_integers(module, scheme, outputs, bias);
    scheme = {};
  } else if (packed) {
    fail("the checkpoint holds {}, but config.json does not give that module integer weights", stored);
  }
  const int64_t rows = std::reduce(outputs.begin(), outputs.end());
  WeightPart whole;
  if (scheme.quantized()) {
    float factor = 1;
    whole.values = take_fp8(module + ".weight", {rows, inputs_}, factor);
    const std::string name = spelling(checkpoint, module, {".weight_scale", ".weight_scale_inv"});
    whole.scales = scheme.weights == Weights::fp8_block     ? loader_.take_scales(name, blocks(rows), blocks(inputs_))
                   : scheme.weights == Weights::fp8_channel ? loader_.take_scales(name, rows)
                                                            : take_tensor_scales(loader_, name, std::ssize(outputs));
    for (float& scale : whole.scales) scale *= factor;
  } else {
    whole.values = loader_.take(module + ".weight", {rows, inputs_});
  }
  if (bias) whole.bias = loader_.take(module + ".bias", {rows});
  if (scheme.input == Input::static_tensor) {
    // The matrices read one input. The largest of their scales clips nothing that any of them would have kept.
    const std::string name = spelling(checkpoint, module, {".input_scale", ".act_scale", ".activation_scale"});
    input_scale_ = std::max(input_scale_, std::ranges::max(take_tensor_scales(loader_, name, std::ssize(outputs))));
  }

  if (scheme.weights == Weights::fp8_tensor && whole.scales.size() > 1) {
    const Tensor biases{whole.bias.data, whole.bias.dtype, rows, 1};
    int64_t first = 0;
    for (size_t i = 0; i < outputs.size(); first += outputs[i++]) {
      WeightPart& part = parts_.emplace_back(WeightPart{whole.values.slice(first, outputs[i]), {whole.scales[i]}});
      if (bias) part.bias = {biases.slice(first, outputs[i]).data, biases.dtype, 1, outputs[i]};
    }
  } else {
    parts_.push_back(std::move(whole));
  }
  schemes_.resize(parts_.size(), scheme);
}

LayerDesc Matrices::unify() {
  LayerDesc layer{.outputs = outputs(), .inputs = inputs_, .dtype = loader_.precision().dtype, .experts = experts_};
  if (integers_fuse()) {
    for (const IntegerModule& module : integers_) module.describe(layer);
    return layer;
  }
  const auto any = [&](Weights weights) {
    return std::ranges::find(schemes_, weights, &QuantScheme::weights) != schemes_.end();
  };
  // A single scale can be repeated over rows or over blocks, but neither of those can stand for the other.
  if (any(Weights::none) || any(Weights::integer) || (any(Weights::fp8_channel) && any(Weights::fp8_block)))
    dequantize();
  const Weights weights = std::ranges::max(schemes_, {}, &QuantScheme::weights).weights;
  const Input input = std::ranges::max(schemes_, {}, &QuantScheme::input).input;

  layer.weights = weight_format(weights);
  layer.input = input_format(input, input_scale_);
  for (WeightPart& part : parts_) {
    if (weights == Weights::fp8_block && part.scales.size() == 1) {
      part.scales = std::vector(blocks(part.values.rows) * blocks(inputs_), part.scales[0]);
    }
  }
  return layer;
}

void Matrices::dequantize() {
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (!schemes_[i].quantized()) continue;
    if (parts_[i].integers) {
      dequantize(parts_[i], integers_.front());
      integers_.pop_front();
    } else {
      dequantize(parts_[i], schemes_[i].weights);
    }
    schemes_[i] = {};
    dequantized_ = true;
  }
}

void Matrices::dequantize(WeightPart& part, const IntegerModule& module) {
  part.values = {part.integers.codes.data, loader_.precision().dtype, part.outputs(), inputs_};
  part.integers = {};
  if (loader_.precision().dry) return;
  part.values.data = converted_.emplace_back(part.values.bytes()).data();
  module.dequantize(part.values);
}

void Matrices::dequantize(WeightPart& part, Weights weights) {
  const Tensor codes = part.values;
  const std::vector<float> scales = std::exchange(part.scales, {});
  part.values.dtype = loader_.precision().dtype;
  if (loader_.precision().dry) return;
  part.values.data = converted_.emplace_back(part.values.bytes()).data();

  std::array<float, 256> numbers{};
  for (int code = 0; code < 256; ++code) numbers[code] = e4m3_to_float(code);
  std::vector<float> values(inputs_);
  for (int64_t row = 0; row < codes.rows; ++row) {
    const auto* source = codes.slice(row, 1).as<const uint8_t>();
    for (int64_t col = 0; col < inputs_; ++col) {
      const int64_t index = weights == Weights::fp8_block     ? row / kScaleGroup * blocks(inputs_) + col / kScaleGroup
                            : weights == Weights::fp8_channel ? row
                                                              : 0;
      values[col] = numbers[source[col]] * scales[index];
    }
    from_floats(values, part.values.dtype, part.values.slice(row, 1).data);
  }
}

}  // namespace quire
