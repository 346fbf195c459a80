// A mixture of dense FP8 experts for a token or two. Each block ranks the logits for itself, and has an equal part of
// the outputs of every pick. A multiprocessor holds a block of each product, so the second waits with its rings full.
//
// A warp's unit of work is a pair of rows of one pick, half the matrix apart: a gate and its multiplier, or any two
// outputs. Neighbouring warps have the same pair, so an expert that two tokens pick can come from L2 the second time.
#include <algorithm>

#include "cuda/common/carveout.cuh"
#include "cuda/common/device.cuh"
#include "cuda/experts/plan.h"
#include "cuda/experts/ranking.cuh"
#include "cuda/sm80/ptx.cuh"
#include "cuda/sm90/experts_lone_fp8.h"

namespace quire::cuda::sm90 {
namespace {

constexpr int kWarps = kMostLoneFp8Tokens;  // each ranks a token
constexpr int kThreads = kWarps * kWarp;
constexpr int kMostPicks = kWarps * kLoneWarps;
constexpr int kMostUnits = kMostPicks;  // in a block of the second product
constexpr int kPieceBytes = 16;         // a lane's, of each row in each step
constexpr int kStages = 5;
constexpr int kStagePieces = 2 * kThreads;
constexpr int kRingBytes = kStages * kStagePieces * kPieceBytes;
constexpr int kGatedBytes = 112 << 10;  // at least: two such blocks must not share a multiprocessor
constexpr int kBridgeSteps = 4;         // go to L2 while the second product reads its inputs
static_assert(kLoneFp8StepBytes == kWarp * kPieceBytes);

struct Params {
  ExpertsArgs op;  // its weights are the host's
  const uint4* weights;
  const float* row_scales;
  uint8_t* activated;
  float in_factor;  // to FP8
  float activated_factor;
  int experts;
  int picks;
  int pairs;        // of rows in an expert
  int block_pairs;  // at most
  int pieces;       // in a row
  int steps;        // likewise
};

struct Shared {
  int experts[kMostPicks];
  float weights[kMostPicks];
  float results[kMostUnits][2];
};

__device__ int lane_number() { return static_cast<int>(threadIdx.x % kWarp); }

__device__ const float* logits_of(const Params& params, int token) {
  return static_cast<const float*>(params.op.logits.data) + token * params.op.logits.cols;
}

// By a warp.
__device__ void rank_token(const Params& params, int token, bool weigh, Shared& shared) {
  const int top_k = params.op.top_k;
  const int lane = lane_number();
  Ranking ranking(logits_of(params, token), params.experts);
  float logit = 0;
#pragma unroll 1
  for (int i = 0; i < top_k; ++i) {
    ranking.advance();
    if (i == lane) {
      shared.experts[token * top_k + i] = ranking.expert();
      logit = ranking.logit();
    }
  }
  if (!weigh) return;
  const float peak = warp_uniform(logit);
  const float weight = lane < top_k ? expf(logit - peak) : 0;
  const float total = params.op.normalize ? lane_reduce(weight, Sum()) : ranking.total(peak);
  if (lane < top_k) shared.weights[token * top_k + lane] = weight / total;
}

// A block's. They are numbered by pair and then by pick.
struct Units {
  __device__ Units(const Params& params, const Shared& shared)
      : params(params),
        shared(shared),
        first_pair(static_cast<int>(blockIdx.x) * params.block_pairs),
        pairs(min(params.block_pairs, params.pairs - first_pair)) {}

  __device__ bool has(int unit) const { return unit < pairs * params.picks; }
  __device__ int pick(int unit) const { return unit % params.picks; }
  __device__ int pair(int unit) const { return first_pair + unit / params.picks; }
  __device__ int64_t first_row(int unit) const {
    return int64_t{shared.experts[pick(unit)]} * 2 * params.pairs + pair(unit);
  }

  const Params& params;
  const Shared& shared;
  int first_pair;
  int pairs;
};

// The steps of a warp's units, in order. A lane reads only what it has copied itself, so it needs no barrier.
class WeightRing {
 public:
  __device__ WeightRing(const Units& units, int warp, uint4* ring)
      : units_(units), own_(ring + threadIdx.x), unit_(warp) {
    begin_unit();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) refill();
  }

  // Has the first steps that the ring could not hold brought to L2.
  __device__ void look_ahead() const {
    const int pieces = min(kBridgeSteps * kWarp, units_.params.pieces - piece_);
    if (!units_.has(unit_) || lane_number() >= 2) return;
    prefetch(row_ + lane_number() * apart() + piece_, pieces * kPieceBytes);
  }

  // Calls `use` with this lane's piece of each row.
  __device__ void take(auto use) {
    sm80::await_copies<kStages - 1>();
    use(own_[stage_], own_[stage_ + kThreads]);
    refill();
  }

 private:
  __device__ int64_t apart() const { return int64_t{units_.params.pairs} * units_.params.pieces; }

  __device__ void begin_unit() {
    piece_ = 0;
    if (units_.has(unit_)) row_ = units_.params.weights + units_.first_row(unit_) * units_.params.pieces;
  }

  __device__ void refill() {
    if (units_.has(unit_)) {
      const int pieces = units_.params.pieces;
      const int piece = piece_ + lane_number();
      const uint4* from = row_ + min(piece, pieces - 1);
      sm80::copy_async(shared_address(own_ + stage_), from, piece < pieces);
      sm80::copy_async(shared_address(own_ + stage_ + kThreads), from + apart(), piece < pieces);
      piece_ += kWarp;
      if (piece_ >= pieces) {
        unit_ += kWarps;
        begin_unit();
      }
    }
    sm80::commit_copies();
    stage_ = stage_ == (kStages - 1) * kStagePieces ? 0 : stage_ + kStagePieces;
  }

  const Units& units_;
  uint4* own_;
  const uint4* row_ = nullptr;
  int unit_;
  int piece_ = 0;  // the warp's first
  int stage_ = 0;  // in pieces
};

// Both leave rows of E4M3, padded with zeros to whole steps.
__device__ void round_tokens(const Params& params, uint4* to) {
  const Tensor& in = params.op.in;
  const int vecs = 2 * params.pieces;
  const int padded = 2 * params.steps * kWarp;
#pragma unroll 1
  for (int token = 0; token < in.rows; ++token) {
    for (int vec = threadIdx.x; vec < padded; vec += kThreads) {
      const uint4 bits = vec < vecs ? __ldcg(static_cast<const uint4*>(in.data) + (token * vecs + vec)) : uint4{};
      store(to, token * padded + vec, DType::e4m3, unpack(bits, in.dtype), params.in_factor);
    }
  }
}

__device__ void copy_activated(const Params& params, uint4* to) {
  const int padded = params.steps * kWarp;
#pragma unroll 1
  for (int pick = 0; pick < params.picks; ++pick) {
    const uint4* row = reinterpret_cast<const uint4*>(params.activated) + int64_t{pick} * params.pieces;
    for (int piece = threadIdx.x; piece < padded; piece += kThreads) {
      sm80::copy_async(shared_address(to + (pick * padded + piece)), row + min(piece, params.pieces - 1),
                       piece < params.pieces);
    }
  }
  sm80::commit_copies();
}

// By a warp: the next unit's two sums. Each lane gives the tensor cores its own weights and the inputs that go with
// them, so the parts of a sum lie on a diagonal.
__device__ float2 multiply_unit(WeightRing& ring, const uint4* in, int steps) {
  const int lane = lane_number();
  float sums[4] = {};
  const auto add = [&](uint32_t first, uint32_t second, uint32_t inputs) {
    const uint2 low = widen_e4m3(first);
    const uint2 high = widen_e4m3(second);
    sm80::mma<DType::f16>(sums, {low.x, high.x, low.y, high.y}, widen_e4m3(inputs));
  };
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const uint4 inputs = in[step * kWarp + lane];
    ring.take([&](uint4 first, uint4 second) {
      add(first.x, second.x, inputs.x);
      add(first.y, second.y, inputs.y);
      add(first.z, second.z, inputs.z);
      add(first.w, second.w, inputs.w);
    });
  }
  const auto diagonal = [&](float even, float odd) {
    return lane_reduce(lane % 4 != lane / 8 ? 0 : lane / 4 % 2 == 0 ? even : odd, Sum());
  };
  return {diagonal(sums[0], sums[1]), diagonal(sums[2], sums[3])};
}

// By a block: the shared expert, then the picks from the best down.
__device__ void combine(const Units& units) {
  const Params& params = units.params;
  const ExpertsArgs& op = params.op;
  for (int i = threadIdx.x; i < 2 * units.pairs * static_cast<int>(op.out.rows); i += kThreads) {
    const int pair = i % units.pairs;
    const int half = i / units.pairs % 2;
    const int token = i / units.pairs / 2;
    uint16_t* out = static_cast<uint16_t*>(op.out.data) + ((2 * token + half) * params.pairs + units.first_pair + pair);
    float sum = 0;
    if (op.shared) {
      sum = unpack_pair(__ldcg(out), op.out.dtype).x / (1 + expf(-__ldcg(logits_of(params, token) + params.experts)));
    }
#pragma unroll 1
    for (int pick = token * op.top_k; pick < (token + 1) * op.top_k; ++pick) {
      sum = fmaf(units.shared.weights[pick], units.shared.results[pair * params.picks + pick][half], sum);
    }
    *out = static_cast<uint16_t>(pack_pair(sum, 0, op.out.dtype));
  }
}

// The second product starts only once the first has waited, so it may read the logits at once.
template <bool kGated>
__global__ void __launch_bounds__(kThreads, 2) lone_fp8_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint4 memory[];
  __shared__ Shared shared;
  uint4* inputs = memory + kRingBytes / kPieceBytes;
  const int warp = warp_number();
  if constexpr (kGated) {
    await_previous();
    let_next_start();
  }
  if (warp < params.op.in.rows) rank_token(params, warp, !kGated, shared);
  __syncthreads();
  const Units units(params, shared);
  WeightRing ring(units, warp, memory);
  if constexpr (kGated) {
    round_tokens(params, inputs);
  } else {
    await_previous();
    let_next_start();
    copy_activated(params, inputs);
    ring.look_ahead();
    sm80::await_copies<0>();
  }
  __syncthreads();

#pragma unroll 1
  for (int unit = warp; units.has(unit); unit += kWarps) {
    const float* scales = params.row_scales + units.first_row(unit);
    const float2 scale{__ldg(scales), __ldg(scales + params.pairs)};
    const int pick = units.pick(unit);
    const int row = kGated ? pick / params.op.top_k : pick;
    const float2 sums = multiply_unit(ring, inputs + int64_t{row} * params.steps * kWarp, params.steps);
    if (lane_number() != 0) continue;
    const float first = sums.x * scale.x;
    const float second = sums.y * scale.y;
    if constexpr (kGated) {
      const float value = __fdividef(first, 1 + __expf(-first)) * second * params.activated_factor;
      params.activated[pick * params.pairs + units.pair(unit)] = static_cast<uint8_t>(pack_e4m3(value, 0, 0, 0));
    } else {
      shared.results[unit][0] = first;
      shared.results[unit][1] = second;
    }
  }
  if constexpr (!kGated) {
    __syncthreads();
    combine(units);
  }
}

template <bool kGated>
void launch_product(const ExpertsArgs& args, const Tensor& activated, int processors, cudaStream_t stream) {
  const PackedWeight& weight = kGated ? *args.up : *args.down;
  const LayerDesc& layer = weight.choice.layer;
  const int picks = static_cast<int>(args.in.rows) * args.top_k;
  const int pairs = static_cast<int>(layer.outputs / 2);
  const Params params{.op = args,
                      .weights = weight.values.as<uint4>(),
                      .row_scales = weight.scales.as<float>(),
                      .activated = activated.as<uint8_t>(),
                      .in_factor = 1 / args.up->choice.input.scale,
                      .activated_factor = 1 / args.down->choice.input.scale,
                      .experts = layer.experts,
                      .picks = picks,
                      .pairs = pairs,
                      .block_pairs = std::min(ceil_div(pairs, processors), kGated ? pairs : kMostUnits / picks),
                      .pieces = static_cast<int>(layer.inputs / kPieceBytes),
                      .steps = static_cast<int>(ceil_div(layer.inputs, kLoneFp8StepBytes))};
  const int64_t needed = kRingBytes + (kGated ? args.in.rows : picks) * params.steps * kLoneFp8StepBytes;
  const auto bytes = static_cast<size_t>(std::max<int64_t>(needed, kGated ? kGatedBytes : 0));
  prefer_shared_bytes<lone_fp8_kernel<kGated>, kRingBytes + kMostLoneFp8Bytes>();
  run("running a few tokens' experts", lone_fp8_kernel<kGated>,
      {dim3(ceil_div(pairs, params.block_pairs)), kThreads, bytes, true}, stream, params);
}

}  // namespace

void launch_lone_fp8(const ExpertsArgs& args, const Tensor& activated, int processors, cudaStream_t stream) {
  launch_product<true>(args, activated, processors, stream);
  launch_product<false>(args, activated, processors, stream);
}

}  // namespace quire::cuda::sm90
