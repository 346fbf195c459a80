#pragma once

#include <fmt/format.h>

#include <array>
#include <string>

#include "backend/backend.h"
#include "selftest/reference.h"

// What the op suite's attention cases and the matrix have in common.
namespace quire::test {

inline constexpr std::array kHeadSizes = {64, 80, 96, 128, 256};
inline constexpr std::array kBlockSizes = {16, 32, 64, 128};
inline constexpr std::array kOutputFormats = {ActFormat{}, ActFormat{ActFormat::fp8_static, 0.011F},
                                              ActFormat{ActFormat::fp8_token}, ActFormat{ActFormat::fp8_group}};
inline constexpr CacheLayer kCacheScales = {.k_scale = 0.037F, .v_scale = 0.021F, .q_scale = 0.029F};
inline constexpr double kSharpness = 1.3;  // deviation of the scores
inline constexpr int32_t kWildIndex = 0x7f7f7f7f;

// One sequence of a batch.
struct Shape {
  int cached = 0;
  int query = 0;
};

constexpr std::array<DType, 3> cache_types(DType dtype) { return {dtype, DType::e4m3, DType::e5m2}; }

// Whether a pool of this size can be had, with room to spare. The CPU pays only for the pages that are touched.
inline bool has_room(const Backend& backend, int64_t bytes) {
  return !backend.info().gpu || backend.memory().free > bytes + (int64_t{1} << 29);
}

inline std::string describe(const AttentionDesc& layer, const Scoring& scoring) {
  return fmt::format("{}{}, {} cache, {}/{} heads of {}, blocks of {}{}{}{}", layer.dtype,
                     layer.fp8_queries ? " with FP8 queries" : "", layer.cache_dtype, layer.heads, layer.kv_heads,
                     layer.head_size, layer.block_tokens, layer.window ? fmt::format(", window {}", layer.window) : "",
                     scoring.soft_cap != 0 ? fmt::format(", soft cap {}", scoring.soft_cap) : "",
                     scoring.sinks.empty() ? "" : ", sinks");
}

}  // namespace quire::test
