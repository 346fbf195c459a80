#include "cuda/experts/workspace.h"

#include <algorithm>
#include <cstddef>

#include "base/error.h"
#include "base/math.h"

namespace quire::cuda {
namespace {

constexpr int kMostPicks = 1 << 16;  // in a pass
constexpr int kMostTiles = kMostPicks / kLeastHeight + kMostExperts;
constexpr int64_t kAlignment = 256;
constexpr int64_t kSlack = 2 * kAlignment;  // between three arrays

// On Hopper, 8,192 tokens of Mixtral in FP8 or of Qwen3-30B-A3B are one pass. The other tier's cards are smaller.
int64_t budget(KernelTier tier) { return int64_t{tier == KernelTier::sm90 ? 384 : 96} << 20; }

// The bytes of a pick's rows.
struct RowBytes {
  // `fused`: the first product can write FP8 with a static scale.
  RowBytes(const Choice& down, bool fused) : results(2 * down.layer.outputs) {
    const bool wide = down.input.kind == ActFormat::wide;
    const bool direct = wide ? !down.layer.groups.reordered : fused && down.input.kind == ActFormat::fp8_static;
    const int64_t input = down.layer.inputs * (wide ? 2 : 1);
    activated = direct ? input : 2 * down.layer.inputs;
    converted = direct ? 0 : input;
  }

  int64_t total() const { return results + activated + converted; }

  int64_t results, activated, converted;
};

}  // namespace

struct ExpertsWorkspace::Tables {
  int counters[(kMostExperts + 1) * kCounterStride];
  Pick picks[kMostPicks];
  Share shares[2][kMostTiles];
  float scales[kMostPicks];  // of the rows of one product's input, and then of the other's
  float totals[kMostPassTokens];
  int first_rows[kMostExperts];
  int tile_counts[2];
};

void ExpertsWorkspace::reserve(const Choice& down) {
  const auto grow = [&](Buffer& buffer, int64_t bytes) {
    if (buffer.bytes() >= bytes) return;
    buffer = {};
    buffer = backend_.allocate(bytes);
  };
  const int64_t experts = down.layer.experts;
  const int64_t row_bytes = RowBytes(down, false).total();
  const int64_t wanted = std::min<int64_t>(kMostPicks, experts * kMostPassTokens) * row_bytes;
  grow(rows_, std::clamp(budget(backend_.info().tier), experts * row_bytes, wanted) + kSlack);
  grow(members_, experts * kMostPassTokens * int64_t{sizeof(uint16_t)});
  if (!tables_.data()) tables_ = backend_.zeroed(sizeof(Tables));
}

int ExpertsWorkspace::most_tokens(const Choice& up, const Choice& down, int top_k) const {
  const int64_t picks = (rows_.bytes() - kSlack) / RowBytes(down, !is_banded(up, backend_.info().tier)).total();
  return std::min(static_cast<int>(std::min<int64_t>(picks, kMostPicks)) / top_k, kMostPassTokens);
}

ExpertsWorkspace::Rows ExpertsWorkspace::rows(const ExpertsProblem& problem) const {
  const LayerDesc& layer = problem.down.layer;
  const RowBytes bytes(problem.down, !is_banded(problem.up, problem.tier));
  const int64_t picks = int64_t{problem.tokens} * problem.top_k;
  auto* results = rows_.as<std::byte>();
  std::byte* activated = results + round_up(picks * bytes.results, kAlignment);
  std::byte* converted = activated + round_up(picks * bytes.activated, kAlignment);
  const auto input = [&](std::byte* data, const Choice& choice) {
    const DType type = choice.input.kind == ActFormat::wide ? layer.dtype : DType::e4m3;
    float* scales = choice.input.kind == ActFormat::fp8_token ? tables_.as<Tables>()->scales : nullptr;
    return Activation{.values = {data, type, picks, choice.layer.inputs}, .scales = scales, .format = choice.input};
  };
  const Activation second = input(bytes.converted == 0 ? activated : converted, problem.down);
  return {.gathered = input(results, problem.up),
          .activated = bytes.converted == 0 ? second.values : Tensor{activated, layer.dtype, picks, layer.inputs},
          .converted = second,
          .results = {results, layer.dtype, picks, layer.outputs}};
}

RouteArgs ExpertsWorkspace::tables(const ExpertsProblem& problem, const ExpertsPlan& plan) const {
  auto* tables = tables_.as<Tables>();  // in device memory: only its addresses are taken
  const int experts = problem.down.layer.experts;
  const int picks = problem.tokens * problem.top_k;
  const auto list = [&](int index, int height) {
    QUIRE_CHECK(height >= kLeastHeight);
    // An expert has at most one tile that is not full, and at most one pick of each token.
    const int most = std::min((picks + std::min(experts, picks) * (height - 1)) / height,
                              experts * ceil_div(problem.tokens, height));
    return TileList{height, most, tables->shares[index], &tables->tile_counts[index]};
  };
  return {.routes = {problem.tokens, experts, problem.top_k, tables->picks, tables->totals, tables->first_rows,
                     members_.as<uint16_t>()},
          .up = list(0, plan.up.height),
          .down = list(1, plan.down.height),
          .counters = tables->counters};
}

}  // namespace quire::cuda
