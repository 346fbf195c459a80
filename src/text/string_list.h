#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace quire::text {

// Many short strings in one allocation.
class StringList {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    bounds_.push_back(bytes_.size());
  }

  size_t size() const { return bounds_.size() - 1; }
  std::string_view operator[](size_t i) const { return {bytes_.data() + bounds_[i], bounds_[i + 1] - bounds_[i]}; }

 private:
  std::string bytes_;
  std::vector<size_t> bounds_{0};
};

}  // namespace quire::text
