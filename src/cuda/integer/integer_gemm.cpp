#include "cuda/integer/integer_gemm.h"

#include <algorithm>

#include "base/error.h"

namespace quire::cuda {
namespace {

constexpr int64_t kReorderedBytes = 64 << 20;  // more tokens than fit are multiplied in turns

// Whole tiles of them.
int64_t most_reordered_tokens(const LayerDesc& layer) {
  return kReorderedBytes / (layer.inputs * size_of(layer.dtype)) / integer::kMaxWidth * integer::kMaxWidth;
}

}  // namespace

IntegerGemm::IntegerGemm(Backend& backend, cudaStream_t stream, const Options& options)
    : backend_(backend),
      stream_(stream),
      packer_(backend, stream),
      planner_(backend.info().tier, backend.info().processors, options.batch_invariant) {}

Choice IntegerGemm::select(const LayerDesc& layer) const {
  const int bits = integer_bits(layer.weights);
  integer::check_layer(layer);
  if (layer.groups.reordered && most_reordered_tokens(layer) == 0) {
    fail("the GPU cannot put {} inputs in activation order", layer.inputs);
  }
  if (!integer::is_built(layer.dtype, bits)) {
    fail("this build has no product of {}-bit weights in {}: build it without QUIRE_ONE_VARIANT", bits, layer.dtype);
  }
  return {.layer = layer,
          .bytes = integer::packed_bytes(layer),
          .kernel = fmt::format("{} INT{} widened to {}", backend_.info().tier, bits, layer.dtype)};
}

PackedWeight IntegerGemm::pack(const Choice& choice, WeightShard shard) {
  if (!partials_.data()) partials_ = backend_.allocate(planner_.workspace_bytes());
  if (choice.layer.groups.reordered && !reordered_.data()) reordered_ = backend_.allocate(kReorderedBytes);
  return packer_.pack(choice, shard);
}

void IntegerGemm::run(const LinearArgs& args) {
  const LayerDesc& layer = args.weight->choice.layer;
  QUIRE_CHECK(!layer.gated && args.out.cols == layer.outputs);
  reorder_and_multiply(args.in, *args.weight, args.out);
}

bool IntegerGemm::try_fused(const GatedLinearArgs& args) {
  const LayerDesc& layer = args.weight->choice.layer;
  if (!layer.gated) return false;
  const Activation& out = args.out;
  QUIRE_CHECK(2 * out.values.cols == layer.outputs);
  const bool wide = out.format.kind == ActFormat::wide;
  reorder_and_multiply(args.in, *args.weight, wide ? out.values : out.wide);
  if (!wide) backend_.quantize({.in = out.wide, .out = out});
  return true;
}

void IntegerGemm::reorder_and_multiply(const Activation& in, const PackedWeight& weight, const Tensor& out) const {
  const LayerDesc& layer = weight.choice.layer;
  QUIRE_CHECK(in.format.kind == ActFormat::wide && in.values.dtype == layer.dtype && in.values.cols == layer.inputs);
  QUIRE_CHECK(out.dtype == layer.dtype && out.rows == in.values.rows);
  const int64_t turn = layer.groups.reordered ? most_reordered_tokens(layer) : out.rows;
  for (int64_t first = 0; first < out.rows; first += turn) {
    const int tokens = static_cast<int>(std::min(turn, out.rows - first));
    Tensor by_place = in.values.slice(first, tokens);
    if (layer.groups.reordered) {
      on_tier(integer::Reorder{tokens, static_cast<int>(layer.inputs), weight.order.as<int32_t>(), by_place.data,
                               reordered_.data()});
      by_place.data = reordered_.data();
    }
    multiply(by_place, weight, out.slice(first, tokens), planner_.choose(integer::Layout(layer), tokens));
  }
}

void IntegerGemm::multiply(const Tensor& in, const PackedWeight& weight, const Tensor& out,
                           const integer::Plan& plan) const {
  const LayerDesc& layer = weight.choice.layer;
  on_tier(integer::Product{.layout = integer::Layout(layer),
                           .tokens = static_cast<int>(out.rows),
                           .type = layer.dtype,
                           .in = in.data,
                           .values = weight.values.data(),
                           .scales = weight.scales.as<uint32_t>(),
                           .zeros = weight.zeros.as<uint16_t>(),
                           .bias = weight.bias.as<float>(),
                           .out = out.data,
                           .partials = partials_.as<float>()},
          plan);
}

}  // namespace quire::cuda
