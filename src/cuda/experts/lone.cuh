#pragma once

#include "cuda/common/carveout.cuh"
#include "cuda/common/kernels.h"
#include "cuda/experts/feed.cuh"
#include "cuda/experts/ranking.cuh"

// A whole mixture in two launches, for so few tokens that they seldom share an expert. Each block ranks its token's
// logits for itself. A warp has one strip of one expert, every few steps of it, and a ring of its own, and a block ends
// by adding up its warps' sums in a fixed order. Each tier compiles this once.
//
//   Product  Grid                           A block's warps
//   gated    (strips / 2, top_k, tokens)    two strips of the pick's expert, four to a strip
//   other    (strips, 1, tokens)            the same strip of each of the token's experts
namespace quire::cuda::QUIRE_TIER {
namespace {

constexpr int kGatedStrips = 2;
// A gated block leaves room for a block of the other product, which fills its rings meanwhile.
constexpr int kGatedStages = 4;
constexpr int kOtherStages = 6;

template <class F>
struct Lone {
  static constexpr int kPieces = F::kBits == 4 ? 2 : 1;
  static constexpr int kRowVecs = kPieces * kPieceVecs;
  using Weights = Feed<F, 1, kPieces>;

  struct Stage {
    uint4 in[kRowVecs];
    Weights::Stage weights;
  };

  static constexpr __host__ __device__ int stages(bool gated) {
    return gated || F::kBits == 16 ? kGatedStages : kOtherStages;
  }
  static constexpr int shared_bytes(bool gated) { return kLoneWarps * stages(gated) * int{sizeof(Stage)}; }
};

struct LoneShared {
  int experts[kLoneWarps];
  float weights[kLoneWarps];
  float2 sums[kLoneWarps][integer::kStripPairs];
};

// By a warp: the first `picks` of a token.
__device__ void rank_lone(const LoneProduct& product, const float* logits, int picks, LoneShared& shared) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  Ranking ranking(logits, product.weights.layout.experts);
  float logit = 0;
#pragma unroll 1
  for (int i = 0; i < picks; ++i) {
    ranking.advance();
    if (i == lane) {
      shared.experts[i] = ranking.expert();
      logit = ranking.logit();
    }
  }
  if (product.weights.layout.gated) return;
  const float peak = warp_uniform(logit);
  const float weight = lane < picks ? expf(logit - peak) : 0;
  const float total = product.normalize ? lane_reduce(weight, Sum()) : ranking.total(peak);
  if (lane < kLoneWarps) shared.weights[lane] = weight / total;
}

// By a warp: steps `split`, `split` + `splits` and so on, of a strip times a row of inputs. All columns come out alike.
template <class F>
__device__ float2 multiply_lone(const LoneProduct& product, int expert, int strip, int row, int split, int splits) {
  using T = Lone<F>;
  extern __shared__ __align__(128) uint4 lone_shared[];
  const integer::Layout& layout = product.weights.layout;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int stages = T::stages(layout.gated);
  auto* ring = reinterpret_cast<T::Stage*>(lone_shared) + threadIdx.x / kWarp * stages;
  const typename T::Weights weights(product.weights, expert, strip);
  const int steps = T::Weights::steps(layout);
  const int vecs = layout.inputs / kVec;
  const uint4* in = static_cast<const uint4*>(product.in) + int64_t{row} * vecs;
  const auto fetch_inputs = [&](int step, T::Stage& to) {
    const int vec = step * T::kRowVecs + lane;
    if (lane < T::kRowVecs) sm80::copy_async(shared_address(&to.in[lane]), in + min(vec, vecs - 1), vec < vecs);
  };

  // The gated product has already waited, and can start on its first step while the others are on their way.
#pragma unroll 1
  for (int stage = 0, step = split; !layout.gated && stage < stages && step < steps; ++stage, step += splits) {
    weights.fetch(step, ring[stage].weights);
  }
  await_previous();
#pragma unroll 1
  for (int stage = 0, step = split; stage < stages; ++stage, step += splits) {
    if (step < steps && layout.gated) weights.fetch(step, ring[stage].weights);
    if (step < steps) fetch_inputs(step, ring[stage]);
    sm80::commit_copies();
  }

  float sums[1][1][4] = {};
#pragma unroll 1
  for (int stage = 0, step = split; step < steps; step += splits, stage = stage + 1 == stages ? 0 : stage + 1) {
    stages == kGatedStages ? sm80::await_copies<kGatedStages - 1>() : sm80::await_copies<kOtherStages - 1>();
    __syncwarp();
    auto& own = ring[stage];
    weights.multiply(own.weights, sums, [&](int /*octet*/, int run) {
      return sm80::load_matrices<false>(shared_address(&own.in[4 * run + lane / kOctet]));
    });
    __syncwarp();
    if (const int later = step + stages * splits; later < steps) {
      weights.fetch(later, own.weights);
      fetch_inputs(later, own);
    }
    sm80::commit_copies();
  }
  return {sums[0][0][0], sums[0][0][2]};
}

template <class F>
__global__ void __launch_bounds__(kLoneWarps* kWarp, 4) lone_kernel(const __grid_constant__ LoneProduct product) {
  __shared__ LoneShared shared;
  const integer::Layout& layout = product.weights.layout;
  const bool gated = layout.gated;
  const int warp = warp_number();
  const int token = static_cast<int>(blockIdx.z);
  const float* logits = static_cast<const float*>(product.logits.data) + token * product.logits.cols;
  if (gated) await_previous();
  let_next_start();
  if (warp == 0) rank_lone(product, logits, gated ? blockIdx.y + 1 : product.top_k, shared);
  __syncthreads();

  const int teams = gated ? kGatedStrips : product.top_k;  // the warps of one share a sum
  const int shift = __clz(teams - 1) - __clz(kLoneWarps - 1);
  const int splits = 1 << shift;
  const int team = warp >> shift;
  const int split = warp & (splits - 1);
  const int pick = gated ? static_cast<int>(blockIdx.y) : team;
  const int strip = static_cast<int>(gated ? blockIdx.x * kGatedStrips + team : blockIdx.x);
  const int pick_row = token * product.top_k + pick;
  RowTerms terms;
  if (team < teams) {
    terms = {product.weights, shared.experts[pick], strip};
    const float2 sums = multiply_lone<F>(product, shared.experts[pick], strip, gated ? token : pick_row, split, splits);
    if (threadIdx.x % 4 == 0) shared.sums[warp][threadIdx.x % kWarp / 4] = sums;
  }
  __syncthreads();

  // A team's first warp finishes its sums.
  const int pair = static_cast<int>(threadIdx.x % kWarp / 4);
  const bool writes = team < teams && split == 0 && threadIdx.x % 4 == 0 && terms.pair() < layout.outputs / 2;
  if (writes) {
    float2 sum{0, 0};
#pragma unroll
    for (int i = 0; i < kLoneWarps; ++i) {
      const float2 part = i < splits ? shared.sums[warp + i][pair] : float2{};
      sum = {sum.x + part.x, sum.y + part.y};
    }
    sum = terms.apply(sum.x, sum.y);
    shared.sums[warp][pair] = sum;
    if (gated)
      static_cast<uint16_t*>(product.out)[pick_row * (layout.outputs / 2) + terms.pair()] = activate<F::kType>(sum);
  }
  if (gated) return;
  __syncthreads();
  if (!writes || warp != 0) return;

  uint32_t& out = static_cast<uint32_t*>(product.out)[token * (layout.outputs / 2) + terms.pair()];
  float2 sum{0, 0};
  if (product.shared) {
    const float gate = 1 / (1 + expf(-__ldcg(logits + layout.experts)));
    sum = unpack_pair(__ldcg(&out), F::kType);
    sum = {sum.x * gate, sum.y * gate};
  }
#pragma unroll
  for (int i = 0; i < kLoneWarps; ++i) {
    const float2 result = i < teams ? shared.sums[i << shift][pair] : float2{};
    sum = {fmaf(shared.weights[i], result.x, sum.x), fmaf(shared.weights[i], result.y, sum.y)};
  }
  out = pack_pair(sum.x, sum.y, F::kType);
}

}  // namespace

void launch(const LoneProduct& product, cudaStream_t stream) {
  const integer::Layout& layout = product.weights.layout;
  const int strips = ceil_div(layout.outputs, integer::kStripRows);
  const dim3 blocks(layout.gated ? ceil_div(strips, kGatedStrips) : strips, layout.gated ? product.top_k : 1,
                    product.logits.rows);
  with_format<!kStartsEarly>(product.weights, [&]<class F>(F) {
    static_assert(Lone<F>::shared_bytes(false) + sizeof(LoneShared) <= 99 << 10);
    prefer_shared_bytes<lone_kernel<F>, Lone<F>::shared_bytes(false)>();
    const auto bytes = static_cast<size_t>(Lone<F>::shared_bytes(layout.gated));
    run("running a few tokens' experts", lone_kernel<F>, {blocks, kLoneWarps * kWarp, bytes, kStartsEarly}, stream,
        product);
  });
}

}  // namespace quire::cuda::QUIRE_TIER
