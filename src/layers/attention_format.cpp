#include "layers/attention_format.h"

#include <fmt/format.h>

#include <cmath>
#include <complex>

#include "layers/rope.h"

namespace quire {
namespace {

// The root mean square of a trained model's query and key channels, without a bias or a norm.
constexpr double kUsualSize = 2;

// Rounding moves a score in proportion to the size of the query times that of the key. Past this product, a layer
// does without FP8.
constexpr double kMaxSizeProduct = 7;

// A stored scale was measured before the offset and the transform, which can make a channel up to sqrt(head_size)
// times the largest that there was. A power of two changes no rounding, except of values that are tiny beside it.
constexpr float kHeadroom = 16;

double sum_of_squares(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum;
}

std::span<const float> bias_of(const HeadWeights& weights, int head, size_t size) {
  return weights.bias.empty() ? std::span<const float>() : std::span(weights.bias).subspan(head * size, size);
}

// The mean square of a head's channels, of whose bias each counts with its pair's share.
double mean_square(const HeadWeights& weights, int head, std::span<const double> shares) {
  const size_t size = 2 * shares.size();
  if (!weights.norm.empty()) return sum_of_squares(weights.norm) / static_cast<double>(size);
  double sum = 0;
  size_t channel = 0;
  for (const double bias : bias_of(weights, head, size)) sum += bias * bias * shares[channel++ % shares.size()];
  return kUsualSize * kUsualSize + sum / static_cast<double>(size);
}

double size_product(const AttentionDesc& layer, const AttentionFacts& facts) {
  // The share of a bias's square that its offset leaves, on average over the model's context.
  std::vector<double> left;
  for (const float frequency : facts.frequencies) {
    const std::complex offset = mean_rotation(frequency, offset_positions(facts.max_positions));
    const std::complex mean = mean_rotation(frequency, facts.max_positions);
    left.push_back(facts.key_offsets ? 1 - std::norm(mean) + std::norm(mean - offset) : 1);
  }
  const std::vector whole(left.size(), 1.0);
  double sum = 0;
  for (int head = 0; head < layer.heads; ++head) {
    sum +=
        mean_square(facts.queries, head, whole) * mean_square(facts.keys, head / (layer.heads / layer.kv_heads), left);
  }
  return std::sqrt(sum / layer.heads);
}

// `scale`, doubled until twice the longest head that the weights can give is within range. Neither the rotation nor
// the transform changes a head's length, and an offset is no longer than the keys that it came from.
float scale_to_fit(float scale, const HeadWeights& weights, int head_size) {
  double longest = 0;
  for (const double weight : weights.norm) longest = std::max(longest, std::abs(weight) * std::sqrt(head_size));
  for (int head = 0; head < std::ssize(weights.bias) / head_size; ++head) {
    longest = std::max(longest, std::sqrt(sum_of_squares(bias_of(weights, head, head_size))));
  }
  while (scale * kE4m3Max < 2 * longest) scale *= 2;
  return scale;
}

}  // namespace

AttentionFormat choose_attention_format(const AttentionDesc& wanted, const AttentionFacts& facts) {
  AttentionDesc layer = wanted;
  const bool too_large = uses_fp8(wanted) && !(size_product(wanted, facts) <= kMaxSizeProduct);
  if (too_large) {
    layer.cache_dtype = layer.dtype;
    layer.fp8_queries = false;
  }

  const KvScales& stored = facts.stored;
  CacheLayer scales;
  std::string text = fmt::format("{} cache", layer.cache_dtype);
  if (too_large) {
    text +=
        fmt::format(" (no FP8: its {} make keys or queries too large)", facts.keys.norm.empty() ? "biases" : "norms");
  }
  if (is_fp8(layer.cache_dtype)) {
    const float usual = stored.source.empty() ? 1 : stored.k * kHeadroom;
    scales.k_scale = scale_to_fit(usual, facts.keys, layer.head_size);
    scales.v_scale = stored.v;
    text += stored.source.empty() ? ", scales of 1 (the checkpoint stores none)" : ", scales from " + stored.source;
    if (scales.k_scale != usual) text += ", raised for large keys";
    if (facts.key_offsets) text += ", key offsets";
  }
  if (uses_fp8(layer)) text += ", Hadamard transform";
  text += fmt::format(", {} queries", layer.query_dtype());
  if (layer.fp8_queries) {
    scales.q_scale = scale_to_fit(stored.q ? *stored.q * kHeadroom : 1, facts.queries, layer.head_size);
    text += stored.q ? " with the checkpoint's scale" : " without a stored scale";
  }
  if (layer.window > 0) text += fmt::format(", a window of {}", layer.window);
  return {.layer = layer, .scales = scales, .description = text};
}

}  // namespace quire
