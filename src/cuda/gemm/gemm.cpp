#include "cuda/gemm/gemm.h"

#include "base/error.h"
#include "cuda/gemm/choice.h"
#include "cuda/gemm/dense_plan.h"
#include "cuda/gemm/library.h"
#include "cuda/gemm/packing.h"
#include "cuda/sm80/widening_gemm.h"
#include "cuda/sm90/block_gemm.h"
#include "cuda/sm90/slim_gemm.h"

namespace quire::cuda {
namespace {

constexpr int kMostOwnTokens = 256;  // up to here an early start gains more than any of cuBLASLt's tiles
constexpr int kMostSlimTokens = 64;
constexpr int kMostSlimOutputs = 256;

// A router at decode sizes, for which the dense product would keep only a few multiprocessors busy.
bool is_slim(const sm90::DenseGemm& gemm) {
  return gemm.out_type == DType::f32 && !gemm.bias && gemm.tokens <= kMostSlimTokens &&
         gemm.outputs <= kMostSlimOutputs;
}

sm90::DenseGemm describe(const Activation& in, const PackedWeight& weight, const Tensor& out) {
  const LayerDesc& layer = weight.choice.layer;
  return {.tokens = static_cast<int>(out.rows),
          .outputs = static_cast<int>(layer.outputs),
          .inputs = static_cast<int>(layer.inputs),
          .type = in.values.dtype,
          .in = in.values.data,
          .token_scales = in.format.kind == ActFormat::fp8_token ? in.scales : nullptr,
          .weights = weight.values.data(),
          .row_scales = weight.scales.as<float>(),
          .bias = weight.bias.data(),
          .bias_type = layer.dtype,
          .out = out.data,
          .out_type = out.dtype};
}

}  // namespace

Gemm::Gemm(Backend& backend, cudaStream_t stream, const Options& options)
    : backend_(backend),
      stream_(stream),
      processors_(backend.info().processors),
      batch_invariant_(options.batch_invariant),
      library_(std::make_unique<LibraryGemm>(backend, stream)),
      widening_workspace_(backend.zeroed(sm80::widening_gemm_workspace(processors_))) {
  if (backend.info().tier == KernelTier::sm90) {
    planner_.emplace(processors_, options.adjust_plan);
    block_workspace_ = backend.zeroed(sm90::block_gemm_workspace(processors_));
  }
}

Gemm::~Gemm() = default;

Choice Gemm::select(const LayerDesc& layer) const {
  Choice choice = choose_gemm(layer, backend_.info().tier);
  if (batch_invariant_ && !planner_ && kernel_of(choice) == GemmKernel::dense) {
    fail(
        "--batch-invariant needs kernel tier sm90 (H100 or H200): on sm80, 16-bit products run in cuBLASLt, whose sums "
        "change with the batch");
  }
  choice.bytes = packed_bytes(choice);
  return choice;
}

PackedWeight Gemm::pack(const Choice& choice, WeightShard shard) {
  return pack_weights(backend_, stream_, choice, shard);
}

void Gemm::run(const LinearArgs& args) {
  const Choice& choice = args.weight->choice;
  QUIRE_CHECK(args.in.format.kind == choice.input.kind && args.in.values.cols == choice.layer.inputs);
  QUIRE_CHECK(args.out.cols == choice.layer.outputs && args.out.rows == args.in.values.rows);
  QUIRE_CHECK(args.out.dtype == choice.layer.dtype || choice.layer.weights == WeightFormat::wide);
  if (args.out.rows == 0) return;
  switch (kernel_of(choice)) {
    case GemmKernel::dense: return run_dense(args);
    case GemmKernel::blocks: return run_blocks(args);
    case GemmKernel::widening: return run_widening(args);
  }
}

bool Gemm::try_fused(const GatedLinearArgs& args) {
  if (!planner_ || kernel_of(args.weight->choice) != GemmKernel::dense) return false;
  const Activation& out = args.out;
  if (out.values.rows == 0) return true;
  // A scale that depends on the values is known only once other blocks have made theirs.
  const bool direct = out.format.kind == ActFormat::wide || out.format.kind == ActFormat::fp8_static;
  sm90::DenseGemm gemm = describe(args.in, *args.weight, direct ? out.values : out.wide);
  gemm.gated = true;
  gemm.gated_factor = out.format.kind == ActFormat::fp8_static ? 1 / out.format.scale : 1;
  sm90::launch(gemm, planner_->plan(gemm).plan, stream_);
  if (!direct) backend_.quantize({.in = out.wide, .out = out});
  return true;
}

void Gemm::run_dense(const LinearArgs& args) {
  if (!planner_) return library_->run(args);
  const sm90::DenseGemm gemm = describe(args.in, *args.weight, args.out);
  if (!batch_invariant_ && is_slim(gemm)) return sm90::launch_slim(gemm, stream_);
  const auto [plan, microseconds] = planner_->plan(gemm);
  if (!batch_invariant_ && gemm.tokens > kMostOwnTokens && LibraryGemm::estimate(args) < microseconds)
    return library_->run(args);
  sm90::launch(gemm, plan, stream_);
}

void Gemm::run_blocks(const LinearArgs& args) {
  const PackedWeight& weight = *args.weight;
  const bool by_block = weight.choice.layer.weights == WeightFormat::fp8_block;
  sm90::launch(sm90::BlockGemm{.tokens = static_cast<int>(args.out.rows),
                               .outputs = static_cast<int>(args.out.cols),
                               .inputs = static_cast<int>(args.in.values.cols),
                               .in = args.in.values.data,
                               .in_scales = args.in.scales,
                               .weights = weight.values.data(),
                               .block_scales = block_scales(weight),
                               .row_scales = by_block ? nullptr : weight.scales.as<float>(),
                               .bias = weight.bias.data(),
                               .out = args.out.data,
                               .out_type = args.out.dtype,
                               .workspace = block_workspace_.data(),
                               .whole_sums = batch_invariant_},
               processors_, stream_);
}

void Gemm::run_widening(const LinearArgs& args) {
  const PackedWeight& weight = *args.weight;
  sm80::launch(sm80::WideningGemm{.tokens = static_cast<int>(args.out.rows),
                                  .outputs = static_cast<int>(args.out.cols),
                                  .inputs = static_cast<int>(args.in.values.cols),
                                  .type = args.out.dtype,
                                  .in = args.in.values.data,
                                  .weights = weight.values.data(),
                                  .row_scales = weight.scales.as<float>(),
                                  .block_scales = block_scales(weight),
                                  .bias = weight.bias.data(),
                                  .out = args.out.data,
                                  .workspace = widening_workspace_.data(),
                                  .whole_sums = batch_invariant_},
               processors_, stream_);
}

}  // namespace quire::cuda
