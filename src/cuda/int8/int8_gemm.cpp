#include "cuda/int8/int8_gemm.h"

#include <algorithm>

#include "backend/integer_scheme.h"
#include "base/error.h"
#include "base/math.h"
#include "cuda/int8/packing.h"
#include "cuda/int8/rounding.h"
#include "cuda/sm80/int8_product.h"
#include "cuda/sm90/int8_product.h"

namespace quire::cuda {
namespace {

// Of one pass.
constexpr int64_t kCodeBytes = 64 << 20;
constexpr int64_t kMostTokens = 8192;
constexpr int64_t kTokenMultiple = 256;  // whole tiles
static_assert(kCodeBytes / kMostInt8Inputs >= kTokenMultiple);

void check_layer(const LayerDesc& layer) {
  if (size_of(layer.dtype) != 2) fail("the GPU runs models in bfloat16 or float16, not in {}", layer.dtype);
  if (layer.weights != WeightFormat::int8) {
    fail("on the GPU, INT8 inputs need 8-bit weights, not {}-bit ones", integer_bits(layer.weights));
  }
  const int64_t width = layer.gated ? layer.outputs / 2 : layer.outputs;
  if (layer.inputs <= 0 || layer.inputs % 8 != 0 || layer.outputs % (layer.gated ? 16 : 8) != 0) {
    fail("on the GPU, an INT8 product needs a multiple of 8 inputs and outputs, not {} and {}", layer.inputs, width);
  }
  if (layer.inputs > kMostInt8Inputs) {
    fail("on the GPU, an INT8 product has 32-bit sums, which hold {} inputs and not {}", kMostInt8Inputs, layer.inputs);
  }
  check_integer_scheme(layer);
}

}  // namespace

Int8Gemm::Int8Gemm(Backend& backend, cudaStream_t stream, const Options& options)
    : backend_(backend), stream_(stream), processors_(backend.info().processors) {
  if (backend.info().tier == KernelTier::sm90) planner_.emplace(processors_, options.adjust_plan);
}

bool Int8Gemm::is_dense(const LayerDesc& layer) const { return planner_ && !is_int8_grouped(layer); }

Choice Int8Gemm::select(const LayerDesc& layer) const {
  check_layer(layer);
  const char* on_sm80 = is_int8_grouped(layer) ? "sm80 grouped int8" : "sm80 int8";
  return {.layer = layer, .bytes = int8_packed_bytes(layer), .kernel = is_dense(layer) ? "sm90 dense int8" : on_sm80};
}

PackedWeight Int8Gemm::pack(const Choice& choice, WeightShard shard) {
  if (!codes_.data()) {
    token_scales_ = backend_.allocate(kMostTokens * int64_t{sizeof(float)});
    token_zeros_ = backend_.allocate(kMostTokens * int64_t{sizeof(int32_t)});
    if (!planner_) splits_ = backend_.zeroed(sm80::int8_workspace(processors_));
    codes_ = backend_.allocate(kCodeBytes);
  }
  return pack_int8(backend_, stream_, choice, shard);
}

void Int8Gemm::run(const LinearArgs& args) { multiply(args.in.values, *args.weight, args.out, false); }

bool Int8Gemm::try_fused(const GatedLinearArgs& args) {
  if (!is_dense(args.weight->choice.layer) || args.out.format.kind != ActFormat::wide) return false;
  multiply(args.in.values, *args.weight, args.out.values, true);
  return true;
}

void Int8Gemm::multiply(const Tensor& in, const PackedWeight& weight, const Tensor& out, bool gated) {
  const LayerDesc& layer = weight.choice.layer;
  QUIRE_CHECK(in.dtype == layer.dtype && in.cols == layer.inputs);
  QUIRE_CHECK(out.rows == in.rows && out.cols == (gated ? layer.outputs / 2 : layer.outputs));
  const int64_t most = std::min(kMostTokens, kCodeBytes / int8_depth(layer) / kTokenMultiple * kTokenMultiple);
  for (int64_t first = 0; first < in.rows; first += most) {
    const int64_t tokens = std::min(most, in.rows - first);
    const Int8Product product = round(in.slice(first, tokens), weight, out.slice(first, tokens));
    if (is_int8_grouped(layer)) {
      const auto size = static_cast<int>(layer.groups.size);
      sm80::launch(product, {weight.scales.as<Int8Group>(), ceil_div(static_cast<int>(in.cols), size), size}, stream_);
    } else if (planner_) {
      sm90::launch(product, gated, planner_->plan(sm90::as_dense(product, gated)).plan, stream_);
    } else {
      sm80::launch(product, splits_.data(), processors_, stream_);
    }
  }
}

Int8Product Int8Gemm::round(const Tensor& in, const PackedWeight& weight, const Tensor& out) {
  const LayerDesc& layer = weight.choice.layer;
  const Rounding rounding{.in = in,
                          .rule = layer.int8_input,
                          .order = weight.order.as<int32_t>(),
                          .depth = int8_depth(layer),
                          .codes = codes_.as<int8_t>(),
                          .scales = token_scales_.as<float>(),
                          .zeros = token_zeros_.as<int32_t>()};
  planner_ ? sm90::launch(rounding, stream_) : sm80::launch(rounding, stream_);
  const bool symmetric = rounding.rule.kind != Int8Input::token_range && rounding.rule.zero == 0;
  return {.tokens = static_cast<int>(in.rows),
          .outputs = static_cast<int>(layer.outputs),
          .depth = rounding.depth,
          .in = rounding.codes,
          .token_scales = rounding.scales,
          .token_zeros = symmetric ? nullptr : rounding.zeros,
          .weights = weight.values.as<int8_t>(),
          .row_scales = is_int8_grouped(layer) ? nullptr : weight.scales.as<float>(),
          .row_sums = weight.zeros.as<int32_t>(),
          .bias = weight.bias.data(),
          .bias_type = layer.dtype,
          .out = out.data,
          .out_type = out.dtype};
}

}  // namespace quire::cuda
