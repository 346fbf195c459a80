#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

namespace quire::bench {

// As NumPy computes them. Without values, each is 0.
class Statistics {
 public:
  explicit Statistics(std::vector<double> values) : sorted_(std::move(values)) {
    if (sorted_.empty()) sorted_ = {0};
    std::ranges::sort(sorted_);
  }

  double mean() const { return std::accumulate(sorted_.begin(), sorted_.end(), 0.0) / sorted_.size(); }

  double deviation() const {
    const double middle = mean();
    double squares = 0;
    for (const double value : sorted_) squares += (value - middle) * (value - middle);
    return std::sqrt(squares / sorted_.size());
  }

  double percentile(double percent) const {
    const double place = percent / 100 * (sorted_.size() - 1);
    const auto below = static_cast<size_t>(place);
    return std::lerp(sorted_[below], sorted_[std::min(below + 1, sorted_.size() - 1)], place - below);
  }

 private:
  std::vector<double> sorted_;
};

}  // namespace quire::bench
