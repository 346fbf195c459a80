#include "checkpoint/scales.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace quire {
namespace {

bool is_grid(const Shape& shape, int64_t rows, int64_t cols) {
  if (shape == Shape{rows, 1, cols, 1}) return true;
  return cols == 1 && (shape == Shape{rows} || shape == Shape{rows, 1, 1} || (rows == 1 && shape.empty()));
}

struct Found {
  float scale = 1;
  std::string_view spelling;
};

// The scale that is stored under one of `spellings`, which may be given for each of `heads`. Adds its name to `names`.
std::optional<Found> find_scale(const Checkpoint& checkpoint, std::string_view attention,
                                std::initializer_list<std::string_view> spellings, int64_t heads,
                                std::vector<std::string>& names) {
  std::optional<Found> found;
  for (const std::string_view spelling : spellings) {
    std::string name = fmt::format("{}.{}", attention, spelling);
    if (!checkpoint.contains(name)) continue;
    const int64_t count = checkpoint.find(name).count() == heads ? heads : 1;
    const float scale = std::ranges::max(read_scales(checkpoint, name, count));
    if (found && found->scale != scale) {
      fail("{} is {}, but {} is {}: they are two names for one scale", names.back(), found->scale, name, scale);
    }
    if (!found) found = Found{scale, spelling};
    names.push_back(std::move(name));
  }
  return found;
}

}  // namespace

std::vector<float> read_scales(const Checkpoint& checkpoint, std::string_view name, int64_t rows, int64_t cols) {
  const Shape& shape = checkpoint.shape(name);
  const Tensor tensor = checkpoint.get(name, is_grid(shape, rows, cols) ? shape : Shape{rows, cols});
  if (tensor.dtype == DType::i32 || tensor.dtype == DType::e4m3) {
    fail("the scale {} has the type {}, not float32, bfloat16 or float16", name, tensor.dtype);
  }
  std::vector<float> scales(tensor.count());
  to_floats(tensor.data, tensor.dtype, scales);
  for (const float scale : scales) {
    // A subnormal scale has no finite reciprocal.
    if (!std::isnormal(scale) || scale < 0) fail("the scale {} holds {}, but must be finite and above 0", name, scale);
  }
  return scales;
}

KvScales read_kv_scales(const Checkpoint& checkpoint, std::string_view attention) {
  const ModelConfig& config = checkpoint.config();
  KvScales scales;
  const auto find = [&](std::initializer_list<std::string_view> spellings, int64_t heads) {
    return find_scale(checkpoint, attention, spellings, heads, scales.tensors);
  };
  const auto k =
      find({"k_scale", "k_proj.output_scale", "k_proj.k_scale", "qkv_proj.k_scale", "k_cache.scale", "attn.k_scale"},
           config.kv_heads);
  const auto v =
      find({"v_scale", "v_proj.output_scale", "v_proj.v_scale", "qkv_proj.v_scale", "v_cache.scale", "attn.v_scale"},
           config.kv_heads);
  const auto both = find({"kv_scale", "attn.kv_scale", "qkv_proj.output_scale"}, config.kv_heads);
  const auto q =
      find({"q_scale", "q_proj.output_scale", "q_proj.q_scale", "qkv_proj.q_scale", "q.scale", "attn.q_scale"},
           config.heads);
  find({"prob_output_scale", "prob_scale", "attn.prob_scale"}, config.heads);

  if (q) scales.q = q->scale;
  if (const auto lone = both ? both : k ? k : v) {
    const Found keys = k.value_or(*lone);
    const Found values = v.value_or(*lone);
    scales.k = keys.scale;
    scales.v = values.scale;
    scales.source = keys.spelling;
    if (values.spelling != keys.spelling) scales.source += fmt::format(" and {}", values.spelling);
  }
  return scales;
}

}  // namespace quire
