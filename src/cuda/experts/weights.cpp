#include "cuda/experts/weights.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/experts/banding.h"
#include "cuda/gemm/choice.h"
#include "cuda/gemm/packing.h"
#include "cuda/runtime.h"

namespace quire::cuda {
namespace {

Codes codes_of(const LayerDesc& layer) {
  switch (layer.weights) {
    case WeightFormat::wide: return Codes::wide;
    case WeightFormat::int4: return Codes::int4;
    case WeightFormat::int8: return Codes::int8;
    default: return Codes::e4m3;
  }
}

integer::Layout layout_of(LayerDesc layer) {
  if (integer_bits(layer.weights) == 0) {
    layer.groups = {.size = layer.weights == WeightFormat::fp8_block ? kScaleGroup : layer.inputs};
  }
  integer::Layout layout(layer);
  layout.bits = bits_of(codes_of(layer));
  return layout;
}

// Of banded floating-point weights.
struct Sizes {
  explicit Sizes(const LayerDesc& layer) {
    const integer::Layout layout = layout_of(layer);
    values = 16 * layout.codes_at(layout.experts, 0, 0);
    if (layer.weights == WeightFormat::wide) return;
    group_scales = 4 * layout.pairs_at(layout.experts, 0, 0);
    row_scales = int64_t{4} * layout.experts * layout.bands * integer::kBandRows;
  }

  int64_t values = 0, group_scales = 0, row_scales = 0;  // bytes
};

// All the experts as one linear layer that `pack_weights` leaves row-major.
Choice stacked(const Choice& choice) {
  Choice tall = choice;
  tall.layer.outputs *= tall.layer.experts;
  if (choice.layer.weights != WeightFormat::wide && choice.input.kind == ActFormat::wide) {
    tall.input = {choice.layer.weights == WeightFormat::fp8_block ? ActFormat::fp8_group : ActFormat::fp8_token};
  }
  return tall;
}

Choice choose_floats(const LayerDesc& layer, KernelTier tier) {
  Choice choice = choose_gemm(layer, tier);
  if (layer.outputs % 16 != 0) fail("the GPU needs experts with a multiple of 16 outputs, not {}", layer.outputs);
  if (choice.input.kind == ActFormat::fp8_group) choice.input = {};  // no grouped kernel scales along a sum
  const DType stored = layer.weights == WeightFormat::wide ? layer.dtype : DType::e4m3;
  if (is_banded(choice, tier)) {
    const Sizes sizes(layer);
    choice.bytes = sizes.values + sizes.group_scales + sizes.row_scales;
    choice.kernel = fmt::format("{} experts, {}{}", tier, stored,
                                stored == layer.dtype ? "" : fmt::format(" widened to {}", layer.dtype));
  } else {
    choice.bytes = packed_bytes(stacked(choice));
    choice.kernel = fmt::format("{} experts, dense {}", tier, stored);
  }
  return choice;
}

// Inputs that the checkpoint would round to INT8 stay in 16 bits, which is more exact.
Choice choose_integers(LayerDesc layer, KernelTier tier) {
  const bool rounded = layer.int8_input.kind != Int8Input::none;
  layer.int8_input = {};
  integer::check_layer(layer);
  return {.layer = layer,
          .bytes = integer::packed_bytes(layer),
          .kernel = fmt::format("{} experts, INT{} widened to {}{}", tier, integer_bits(layer.weights), layer.dtype,
                                rounded ? " without rounding the inputs to INT8" : "")};
}

}  // namespace

Choice choose_experts(const LayerDesc& layer, KernelTier tier) {
  if (layer.experts < 1 || layer.experts > kMostExperts) {
    fail("the GPU runs mixtures of at most {} experts, not of {}", kMostExperts, layer.experts);
  }
  Choice choice = integer_bits(layer.weights) == 0 ? choose_floats(layer, tier) : choose_integers(layer, tier);
  if (is_banded(choice, tier) && !is_compiled(codes_of(layer), layer.dtype)) {
    fail("this build has no kernel for {}: build it without QUIRE_ONE_VARIANT", choice.kernel);
  }
  return choice;
}

PackedWeight pack_experts(Backend& backend, cudaStream_t stream, integer::Packer& packer, const Choice& choice,
                          WeightShard shard) {
  const LayerDesc& layer = choice.layer;
  if (integer_bits(layer.weights) != 0) return packer.pack(choice, shard);
  if (std::ranges::any_of(shard, [](const WeightPart& part) { return static_cast<bool>(part.bias); })) {
    fail("the GPU has no kernel for floating-point experts with a bias");
  }
  PackedWeight plain = pack_weights(backend, stream, stacked(choice), shard);
  if (!is_banded(choice, backend.info().tier)) {
    plain.choice = choice;
    return plain;
  }

  const Sizes sizes(layer);
  PackedWeight packed{.choice = choice, .values = backend.allocate(sizes.values)};
  if (sizes.row_scales > 0) packed.scales = backend.allocate(sizes.group_scales + sizes.row_scales);
  launch(Banding{.layout = layout_of(layer),
                 .type = layer.dtype,
                 .values = plain.values.data(),
                 .row_scales = plain.scales.as<float>(),
                 .block_scales = block_scales(plain),
                 .banded_values = packed.values.data(),
                 .banded_scales = packed.scales.as<uint32_t>(),
                 .banded_row_scales = packed.scales.as<float>() + sizes.group_scales / 4},
         stream);
  check(cudaStreamSynchronize(stream), "laying out the experts' weights");  // before `plain` goes
  return packed;
}

BandedWeights banded_weights(const PackedWeight& weight) {
  const LayerDesc& layer = weight.choice.layer;
  const bool fp8 = codes_of(layer) == Codes::e4m3;
  return {.layout = layout_of(layer),
          .codes = codes_of(layer),
          .type = layer.dtype,
          .values = weight.values.data(),
          .scales = weight.scales.as<uint32_t>(),
          .zeros = weight.zeros.as<uint16_t>(),
          .row_scales = fp8 ? weight.scales.as<float>() + Sizes(layer).group_scales / 4 : nullptr,
          .bias = weight.bias.as<float>()};
}

}  // namespace quire::cuda
