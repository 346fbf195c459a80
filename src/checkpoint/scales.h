#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quire {

class Checkpoint;

// The tensor `name` as a grid of floats, each finite and above zero. Producers add and drop dimensions of 1: the shape
// may be [rows, cols] or [rows, 1, cols, 1], for one column also [rows] or [rows, 1, 1], and for one value [].
std::vector<float> read_scales(const Checkpoint& checkpoint, std::string_view name, int64_t rows = 1, int64_t cols = 1);

// The cache holds fp8(k / KvScales::k), and likewise for v.
struct KvScales {
  float k = 1;
  float v = 1;
  std::optional<float> q;  // for FP8 queries
  std::string source;  // for the log, alike for all layers: "k_scale and v_scale", "kv_scale"; empty if none is stored
  std::vector<std::string> tensors;  // the full names that were read
};

// `attention` is the module's name: "model.layers.0.self_attn". A lone scale of K or V serves for both. Of scales for
// each head the largest is taken. A scale for the probabilities is checked, and listed in `tensors`, but not returned:
// the kernels multiply probabilities by 256, which cannot clip.
KvScales read_kv_scales(const Checkpoint& checkpoint, std::string_view attention);

}  // namespace quire
