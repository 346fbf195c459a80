#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "text/parsers/format.h"

namespace quire::parsers {

// Finds markers in a stream of bytes, and holds only what may be the start of one.
class MarkerFinder {
 public:
  // The marker that this byte completes, or nothing. Text that is now known to be no marker is added to `text`.
  std::string_view put(char byte, Markers markers, std::string& text) {
    held_ += byte;
    while (!held_.empty()) {
      for (const std::string_view marker : markers) {
        if (!marker.starts_with(held_)) continue;
        if (marker.size() > held_.size()) return {};
        held_.clear();
        return marker;
      }
      text += held_.front();
      held_.erase(0, 1);
    }
    return {};
  }

  bool holds() const { return !held_.empty(); }
  std::string release() { return std::exchange(held_, {}); }

 private:
  std::string held_;
};

}  // namespace quire::parsers
