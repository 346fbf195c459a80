#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "base/error.h"
#include "step/request.h"

// Refusals of a request's field, which name it and its range.
namespace quire {

template <class T>
void require(bool valid, std::string_view name, std::string_view range, T value) {
  if (!valid) throw RequestError(fmt::format("{} must be {}, got {}.", name, range, value), std::string(name));
}

template <class T>
void require_between(std::string_view name, T value, T least, T most) {
  if (!(value >= least && value <= most)) require(false, name, fmt::format("in [{}, {}]", least, most), value);
}

inline void require_count(std::string_view name, size_t count, size_t most) {
  if (count > most) require(false, name, fmt::format("at most {} items", most), count);
}

inline void require_ids(std::string_view name, std::span<const Token> ids, size_t most, int vocab_size) {
  require_count(name, ids.size(), most);
  for (const Token id : ids) require_between(name, id, 0, vocab_size - 1);
}

}  // namespace quire
