#include "layers/linear.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace quire {
namespace {

std::string describe(const Choice& choice) {
  const LayerDesc& layer = choice.layer;
  if (layer.weights == WeightFormat::wide) return choice.kernel;
  return fmt::format("{}; FP8 weights by {}, FP8 inputs {}", choice.kernel,
                     layer.weights == WeightFormat::fp8_tensor ? "tensor" : "channel",
                     choice.input.kind == ActFormat::fp8_static ? "with a static scale" : "by token");
}

bool same_contents(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.bytes() == b.bytes() && std::memcmp(a.data, b.data, a.bytes()) == 0;
}

}  // namespace

Linear::Linear(Loader& loader, const Spec& spec) {
  const Quantization& quantization = loader.checkpoint().quantization();
  const std::string first = fmt::format("{}.{}", spec.parent, spec.parts.front().name);
  const QuantScheme scheme = quantization.scheme(first);
  const bool by_channel = scheme.weights == QuantScheme::Weights::fp8_channel;
  const bool is_static = scheme.input == QuantScheme::Input::static_tensor;

  LayerDesc layer{.inputs = spec.inputs, .dtype = loader.precision().dtype, .gated = spec.gated};
  if (scheme.quantized()) {
    layer.weights = by_channel ? WeightFormat::fp8_channel : WeightFormat::fp8_tensor;
    layer.input = is_static ? ActFormat{ActFormat::fp8_static, 0} : ActFormat{ActFormat::fp8_token};
  } else if (loader.precision().quantize_fp8) {
    layer.weights = WeightFormat::fp8_channel;
    layer.input = {ActFormat::fp8_token};
  }

  std::string name = spec.parent;
  std::vector<WeightPart> shard;
  for (const Part& part : spec.parts) {
    const std::string module = fmt::format("{}.{}", spec.parent, part.name);
    if (quantization.scheme(module) != scheme) {
      fail("{} and {} are quantized differently, which Quire cannot run yet: it fuses them", first, module);
    }
    name += fmt::format("{}{}", shard.empty() ? '.' : '+', part.name);
    layer.outputs += part.outputs;

    WeightPart& stored = shard.emplace_back();
    stored.values = loader.take(module + ".weight", {part.outputs, spec.inputs}, scheme.quantized());
    if (scheme.quantized()) stored.scales = loader.take_scales(module + ".weight_scale", by_channel ? part.outputs : 1);
    if (spec.bias) stored.bias = loader.take(module + ".bias", {part.outputs});
    // The parts read one input. The largest of their scales clips nothing that any of them would have kept.
    if (is_static) layer.input.scale = std::max(layer.input.scale, loader.take_scales(module + ".input_scale", 1)[0]);
  }
  pack(loader, name, layer, shard);
}

Linear Linear::head(Loader& loader, const std::string& name, const std::string& embedding) {
  const ModelConfig& config = loader.checkpoint().config();
  const Shape shape{config.vocab_size, config.hidden_size};
  const Tensor table = loader.take(embedding + ".weight", shape);
  const bool stored = loader.checkpoint().contains(name + ".weight");
  const WeightPart part{.values = stored ? loader.take(name + ".weight", shape) : table};

  if (!stored && !config.tie_word_embeddings) {
    log::warning("tie_word_embeddings is false, but the checkpoint has no {}.weight: using the embedding", name);
  } else if (stored && config.tie_word_embeddings && !same_contents(part.values, table)) {
    log::warning("tie_word_embeddings is true, but {}.weight differs from the embedding: using it as stored", name);
  }
  const LayerDesc layer{.outputs = config.vocab_size, .inputs = config.hidden_size, .dtype = loader.precision().dtype};
  return {loader, name, layer, {&part, 1}};
}

void Linear::pack(Loader& loader, const std::string& name, const LayerDesc& layer, WeightShard shard) {
  Choice choice;
  try {
    choice = loader.backend().select(layer);
  } catch (const Error& error) {
    fail("cannot run {}: {}", name, error.what());
  }
  loader.record_choice(name, describe(choice));
  weight_ = loader.backend().pack(choice, shard);
}

Tensor Linear::operator()(Pass& pass, const Activation& in, const Buffer& out) const {
  const Tensor result = pass.rows(out, outputs());
  pass.backend.linear({.in = in, .weight = &weight_, .out = result});
  return result;
}

}  // namespace quire
