#include "cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <span>

#include "backend/random.h"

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

}  // namespace

void sample_row(const Kernels& kernels, const SampleArgs& args, int64_t index, std::vector<float>& spare) {
  const Logits logits(args.logits.slice(index, 1).as<float>(), args.logits.cols);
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
  if (position >= sampling.known) {
    token = sampling.temperature == 0 ? static_cast<int32_t>(std::ranges::find(logits, peak) - logits.begin())
                                      : draw(logits, peak, lowest_kept(kernels, logits, peak, sampling, spare),
                                             sampling.temperature, noise_key(sampling.seed, position));
  }
  out = {.token = token};
  if (sampling.logprobs < 0) return;

  const double log_total = std::log(kernels.sum_exp(logits.data(), std::ssize(logits), peak, 1));
  const auto logprob = [&](float logit) { return static_cast<float>(static_cast<double>(logit) - peak - log_total); };
  const float chosen = logits[token];
  out.rank = 1 + static_cast<int32_t>(std::ranges::count_if(logits, [&](float logit) { return logit > chosen; }));
  out.logprob = logprob(chosen);
  const std::span top(args.top + index * args.max_top, std::min(sampling.logprobs, args.max_top));
  find_top(logits, top);
  for (TopLogprob& entry : top) entry.logprob = logprob(entry.logprob);
}

}  // namespace quire::cpu
