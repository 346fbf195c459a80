#include "cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <span>

#include "backend/random.h"
#include "cpu/rules.h"

namespace quire::cpu {
namespace {

using Logits = std::span<const float>;

constexpr float kLowest = std::numeric_limits<float>::lowest();

// The first logit, from the largest down, at which the mass reaches `wanted`. Sorts little more than it passes.
float nucleus_edge(std::span<float> logits, float peak, float temperature, double wanted) {
  double mass = 0;
  auto next = logits.begin();
  for (int64_t run = 64; next != logits.end(); run *= 8) {
    const auto end = next + std::min<int64_t>(run, logits.end() - next);
    std::nth_element(next, end, logits.end(), std::greater());
    std::sort(next, end, std::greater());
    for (; next != end; ++next) {
      mass += std::exp((static_cast<double>(*next) - peak) / temperature);
      if (mass >= wanted) return *next;
    }
  }
  return logits.back();
}

// Each filter keeps the logits from some value up. This is the lowest that they all keep.
float lowest_kept(const Kernels& kernels, Logits logits, float peak, const RowSampling& sampling,
                  std::vector<float>& spare) {
  const bool top_k = sampling.top_k > 0 && sampling.top_k < std::ssize(logits);
  if (sampling.min_p <= 0 && !top_k && sampling.top_p >= 1) return kLowest;

  spare.assign(logits.begin(), logits.end());
  if (sampling.min_p > 0) {
    const double bound = peak + sampling.temperature * std::log(std::min<double>(sampling.min_p, 1));
    std::erase_if(spare, [&](float logit) { return logit < bound; });
  }
  if (top_k && sampling.top_k < std::ssize(spare)) {
    std::nth_element(spare.begin(), spare.begin() + (sampling.top_k - 1), spare.end(), std::greater());
    std::erase_if(spare, [bound = spare[sampling.top_k - 1]](float logit) { return logit < bound; });
  }
  if (sampling.top_p >= 1) return std::max(kLowest, std::ranges::min(spare));
  const double total = kernels.sum_exp(spare.data(), std::ssize(spare), peak, sampling.temperature);
  return std::max(kLowest, nucleus_edge(spare, peak, sampling.temperature, sampling.top_p * total));
}

// An upper bound on `gumbel_noise` that takes no logarithm: the noise is below -ln u, and u has these leading zeros.
double noise_bound(uint64_t key, int token) {
  const int zeros = std::countl_zero(mix_bits(key + static_cast<uint64_t>(token) * kGoldenGamma));
  return (zeros + 1) * std::numbers::ln2 + 1e-3;
}

int32_t draw(Logits logits, float peak, float lowest, float temperature, uint64_t key) {
  const double factor = 1.0 / temperature;
  double best = -std::numeric_limits<double>::infinity();
  int32_t chosen = 0;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < lowest) continue;
    const double scaled = (static_cast<double>(logits[token]) - peak) * factor;
    if (scaled + noise_bound(key, token) < best) continue;
    if (const double score = scaled + gumbel_noise(key, token); score > best) {
      best = score;
      chosen = token;
    }
  }
  return chosen;
}

// Fills `top` with the largest logits.
void find_top(Logits logits, std::span<TopLogprob> top) {
  if (top.empty()) return;
  const auto better = [](const TopLogprob& a, const TopLogprob& b) {
    return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
  };
  int32_t token = 0;
  for (; token < std::ssize(top); ++token) top[token] = {token, logits[token]};
  std::make_heap(top.begin(), top.end(), better);
  for (; token < std::ssize(logits); ++token) {
    if (logits[token] <= top.front().logprob) continue;
    std::pop_heap(top.begin(), top.end(), better);
    top.back() = {token, logits[token]};
    std::push_heap(top.begin(), top.end(), better);
  }
}

Logits row_of(const Tensor& logits, int64_t index) {
  return {logits.slice(index, 1).as<float>(), static_cast<size_t>(logits.cols)};
}

// Reports logit / temperature, or its log-softmax. `top` gets the `listed` tokens if there are any, or the likeliest.
Sampled report(const Kernels& kernels, Logits logits, float temperature, bool normalize, int32_t token,
               std::span<const int32_t> listed, std::span<TopLogprob> top) {
  const float peak = kernels.largest(logits.data(), std::ssize(logits));
  if (!std::isfinite(peak)) return {.token = -1};
  const double origin = normalize ? peak : 0;
  const double log_total =
      normalize ? std::log(kernels.sum_exp(logits.data(), std::ssize(logits), peak, temperature)) : 0;
  const auto value = [&](float logit) { return static_cast<float>((logit - origin) / temperature - log_total); };

  if (listed.empty()) {
    find_top(logits, top);
  } else {
    for (size_t i = 0; i < top.size(); ++i) top[i].token = listed[i];
  }
  for (TopLogprob& entry : top) entry.logprob = value(logits[entry.token]);
  const float chosen = logits[token];
  const auto larger = std::ranges::count_if(logits, [&](float logit) { return logit > chosen; });
  return {.token = token, .rank = 1 + static_cast<int32_t>(larger), .logprob = value(chosen)};
}

}  // namespace

void sample_row(const Kernels& kernels, const SampleArgs& args, int64_t index, std::vector<float>& spare) {
  const Logits logits = row_of(args.logits, index);
  const int64_t row = args.rows[index];
  const RowSampling& sampling = args.tables.sampling[row];
  const int32_t position = args.tables.lengths[row];
  int32_t beyond_table = 0;
  int32_t& token =
      position < args.tables.max_len ? args.tables.tokens[row * args.tables.max_len + position] : beyond_table;
  Sampled& out = args.out[index];

  const float peak = kernels.largest(logits.data(), std::ssize(logits));
  if (!std::isfinite(peak)) {
    token = 0;
    out = {.token = -1};
    return;
  }
  const bool greedy = sampling.temperature == 0;
  const float lowest = greedy ? kLowest : lowest_kept(kernels, logits, peak, sampling, spare);
  if (position >= sampling.known) {
    token = greedy ? static_cast<int32_t>(std::ranges::find(logits, peak) - logits.begin())
                   : draw(logits, peak, lowest, sampling.temperature, noise_key(sampling.seed, position));
  }
  out = {.token = token};
  if (sampling.logprobs < 0) return;

  const bool raw = args.mode == LogprobsMode::raw_logprobs || args.mode == LogprobsMode::raw_logits;
  const bool normalize = args.mode == LogprobsMode::raw_logprobs || args.mode == LogprobsMode::processed_logprobs;
  Logits reported = raw && args.raw ? row_of(args.raw, index) : logits;
  if (!raw && lowest > kLowest) {
    spare.assign(logits.begin(), logits.end());
    std::ranges::replace_if(
        spare, [&](float logit) { return logit < lowest; }, -std::numeric_limits<float>::infinity());
    reported = spare;
  }
  std::span<const int32_t> listed;
  if (const RowRules* rules = args.tables.rules) listed = entries(rules[row], rules[row].logprob_tokens);
  const int count = std::min(listed.empty() ? sampling.logprobs : static_cast<int>(listed.size()), args.max_top);
  out = report(kernels, reported, raw || greedy ? 1 : sampling.temperature, normalize, token, listed,
               std::span(args.top + index * args.max_top, count));
}

void score_row(const Kernels& kernels, const ScoreArgs& args, int64_t index) {
  args.out[index] =
      report(kernels, row_of(args.logits, index), 1, args.normalize, args.tokens[args.positions[index] + 1], {},
             std::span(args.top + index * args.top_count, args.top_count));
}

}  // namespace quire::cpu
