// Sampling: a threshold for the filters, a Gumbel-max draw above it, and logprobs for the rows that ask.
#include <algorithm>

#include "backend/random.h"
#include "cuda/common/kernels.h"
#include "cuda/common/report.cuh"
#include "cuda/common/select.cuh"

namespace quire::cuda {
namespace {

constexpr int kDrawThreads = 256;
constexpr Count kBadRow = ~Count{0};

// The workspace has one for each row of logits. `best` and `arrivals` are zero between launches.
struct RowState {
  Count best;  // the winning score's key, then its token's complement, so that the lowest id wins a tie
  int arrivals;
  uint32_t floor;  // the smallest key that the filters let through
  int token;
};

// Row blockIdx.x of the logits.
struct SampleRow {
  __device__ explicit SampleRow(const SampleArgs& args)
      : row(args.rows[blockIdx.x]),
        sampling(args.tables.sampling[row]),
        logits(static_cast<const float*>(args.logits.data) + blockIdx.x * args.logits.cols),
        size(static_cast<int>(args.logits.cols)),
        state(static_cast<RowState*>(args.workspace)[blockIdx.x]) {}

  __device__ bool filtered() const {
    return sampling.temperature > 0 && (sampling.min_p > 0 || sampling.top_k > 0 || sampling.top_p < 1);
  }

  int64_t row;
  RowSampling sampling;
  const float* logits;
  int size;
  RowState& state;
};

__global__ void __launch_bounds__(kMaxThreads) filter_kernel(SampleArgs args) {
  const SampleRow r(args);
  if (!r.filtered()) return;
  const RowSampling& sampling = r.sampling;
  const float largest = largest_of(r.logits, r.size);

  uint32_t floor = sampling.min_p > 0 ? to_key(largest + sampling.temperature * logf(sampling.min_p)) : 0;
  if (sampling.top_k > 0 && sampling.top_k < r.size) floor = find_nth(r.logits, r.size, floor, sampling.top_k).key;
  if (sampling.top_p < 1) {
    const float inverse = 1 / sampling.temperature;
    const auto mass = [&](float logit) { return __float2uint_rn(__expf((logit - largest) * inverse) * 0x1p31F); };
    const auto share = [&](Count total) { return ceil(static_cast<double>(total) * sampling.top_p); };
    floor = find_threshold(r.logits, r.size, floor, mass, share).key;
  }
  if (threadIdx.x == 0) r.state.floor = floor;
}

// gridDim.y blocks share a row, so that a small batch still uses the whole GPU.
__global__ void __launch_bounds__(kDrawThreads) draw_kernel(SampleArgs args) {
  const SampleRow r(args);
  const int position = args.tables.lengths[r.row];
  const uint32_t floor = r.filtered() ? r.state.floor : 0;
  const uint64_t key = noise_key(r.sampling.seed, position);
  const bool greedy = r.sampling.temperature == 0;
  const float inverse = greedy ? 1 : 1 / r.sampling.temperature;

  Count best = 0;
  float bar = -INFINITY;  // the warp's best score: exact noise is costly, and few tokens can reach it
  constexpr int kBatch = 4;
  for (int first = blockIdx.y * kBatch * kDrawThreads; first < r.size; first += gridDim.y * kBatch * kDrawThreads) {
    const auto token = [&](int n) { return static_cast<int>(first + n * kDrawThreads + threadIdx.x); };
    float logits[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) logits[n] = token(n) < r.size ? r.logits[token(n)] : -INFINITY;
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      constexpr float kSlack = 0.01F;  // more than the quick logarithm's error
      const float logit = logits[n];
      if (!(logit < INFINITY)) best = kBadRow;
      const float u = uniform_noise(key, token(n));
      const bool contends =
          logit > -INFINITY && to_key(logit) >= floor && fmaf(logit, inverse, greedy ? 0 : kSlack - __logf(u)) >= bar;
      if (!__any_sync(kAllLanes, contends)) continue;
      const float score = !contends ? -INFINITY : greedy ? logit : fmaf(logit, inverse, gumbel_of(u));
      if (contends) best = max(best, Count{to_key(score)} << 32 | ~static_cast<uint32_t>(token(n)));
      bar = max(bar, lane_reduce(score, Max()));
    }
  }
  best = block_reduce(best, Max(), Count{0});
  if (threadIdx.x == 0) atomicMax(&r.state.best, best);
  if (!last_to_arrive(&r.state.arrivals, gridDim.y) || threadIdx.x != 0) return;

  best = atomicExch(&r.state.best, 0);
  const bool failed = best == 0 || best == kBadRow;
  int32_t& entry = args.tables.tokens[r.row * args.tables.max_len + position];
  if (position >= r.sampling.known) entry = failed ? 0 : static_cast<int32_t>(~best);
  args.out[blockIdx.x].token = r.state.token = failed ? -1 : entry;
}

__global__ void __launch_bounds__(kMaxThreads) logprobs_kernel(SampleArgs args) {
  const SampleRow r(args);
  if (r.sampling.logprobs < 0 || r.state.token < 0) return;
  const bool processed = args.mode == LogprobsMode::processed_logprobs || args.mode == LogprobsMode::processed_logits;
  Report report{.logits = r.logits, .size = r.size};
  if (processed && r.sampling.temperature > 0) {
    report.floor = r.filtered() ? r.state.floor : 0;
    report.factor = 1 / r.sampling.temperature;
  } else if (!processed && args.raw.data) {
    report.logits = static_cast<const float*>(args.raw.data) + blockIdx.x * args.raw.cols;
    if (report.broken()) {  // where the rules hid it from the draw
      if (threadIdx.x == 0) args.out[blockIdx.x].token = -1;
      return;
    }
  }
  if (args.mode == LogprobsMode::raw_logprobs || args.mode == LogprobsMode::processed_logprobs) report.normalize();
  report.describe(r.state.token, args.out[blockIdx.x]);

  TopLogprob* top = args.top + int64_t{blockIdx.x} * args.max_top;
  const RowRules* rules = args.tables.rules ? args.tables.rules + r.row : nullptr;
  if (!rules || rules->logprob_tokens.count == 0) return report.list(min(r.sampling.logprobs, args.max_top), top);
  for (int i = threadIdx.x; i < min(rules->logprob_tokens.count, args.max_top); i += kMaxThreads) {
    const int token = rules->words[rules->logprob_tokens.begin + i];
    top[i] = {token, report.value(token)};
  }
}

__global__ void __launch_bounds__(kMaxThreads) score_kernel(ScoreArgs args) {
  Report report{.logits = static_cast<const float*>(args.logits.data) + blockIdx.x * args.logits.cols,
                .size = static_cast<int>(args.logits.cols)};
  const bool failed = report.broken();
  const int token = args.tokens[args.positions[blockIdx.x] + 1];
  if (threadIdx.x == 0) args.out[blockIdx.x].token = failed ? -1 : token;
  if (failed) return;
  if (args.normalize) report.normalize();
  report.describe(token, args.out[blockIdx.x]);
  report.list(args.top_count, args.top + int64_t{blockIdx.x} * args.top_count);
}

}  // namespace

void launch(const ScoreArgs& args, cudaStream_t stream) {
  run("launching score", score_kernel, {dim3(args.logits.rows), kMaxThreads}, stream, args);
}

int64_t sample_workspace(int rows) { return rows * int64_t{sizeof(RowState)}; }

void launch(const SampleArgs& args, int processors, cudaStream_t stream) {
  const int64_t rows = args.logits.rows;
  if (rows == 0) return;
  const Grid by_row{dim3(rows), kMaxThreads};
  const int64_t shares =
      std::min(ceil_div(int64_t{8} * processors, rows), ceil_div(args.logits.cols, 4 * kDrawThreads));
  if (args.any_filter) run("launching the sampler's filters", filter_kernel, by_row, stream, args);
  run("launching the sampler", draw_kernel, {dim3(rows, shares), kDrawThreads}, stream, args);
  if (args.any_logprobs) run("launching logprobs", logprobs_kernel, by_row, stream, args);
}

}  // namespace quire::cuda
