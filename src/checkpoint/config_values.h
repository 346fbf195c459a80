#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>

#include "checkpoint/json.h"

// What the readers of config.json's parts have in common.
namespace quire::checkpoint {

// Far above any real model, and low enough that widths such as (heads + 2 * kv_heads) * head_dim fit an int.
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxVocab = 1 << 24;
inline constexpr int kMaxCount = 4096;  // layers, experts, heads and a head's size
inline constexpr int kMaxPositions = 1 << 30;

// The first that is not null; failing that the last, which still knows its name.
inline Json first_of(std::initializer_list<Json> values) {
  return *std::find_if(values.begin(), values.end() - 1, [](const Json& value) { return static_cast<bool>(value); });
}

inline int size_or(const Json& value, int fallback, int highest) {
  return value ? static_cast<int>(value.integer(1, highest)) : fallback;
}

inline double positive(const Json& value, double highest = 1e9) {
  const double number = value.number();
  if (!(static_cast<float>(std::min(number, highest)) > 0) || number > highest) {
    value.reject(fmt::format("above 0 and at most {}", highest));
  }
  return number;
}

inline double positive_or(const Json& value, double fallback, double highest = 1e9) {
  return value ? positive(value, highest) : fallback;
}

}  // namespace quire::checkpoint
