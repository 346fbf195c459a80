#pragma once

#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace quire::checkpoint {

// Reads little-endian data from front to back, and never past its end.
class Cursor {
 public:
  // `part` says what is being read: "the pickle".
  Cursor(std::string_view bytes, std::string_view part) : rest_(bytes), part_(part) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) fail("it is cut short or damaged, in {}: download it again", part_);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class Integer>
  Integer read() {
    Integer value;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

 private:
  std::string_view rest_, part_;
};

}  // namespace quire::checkpoint
