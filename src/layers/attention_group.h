#pragma once

#include <span>
#include <vector>

#include "layers/loader.h"

namespace quire {

// What a model's attention layers have in common: the rotation, the block size, and so one block table. They may
// differ in window, cache type and query type. Layers that agree in those are of one kind, and share a plan.
class AttentionGroup {
 public:
  explicit AttentionGroup(Loader& loader);

  // A layer without a window, in the formats that the Precision asks for.
  const AttentionDesc& shape() const { return shape_; }
  std::span<const float> frequencies() const { return frequencies_; }
  const float* device_frequencies() const { return device_frequencies_.as<float>(); }

  // Chooses the kernel for the next layer, and returns that layer's number.
  int add(const Backend& backend, const AttentionDesc& layer);

  int layers() const { return static_cast<int>(kind_of_.size()); }
  std::span<const AttentionChoice> kinds() const { return kinds_; }
  int kind_of(int layer) const { return kind_of_[layer]; }
  const AttentionChoice& choice(int layer) const { return kinds_[kind_of(layer)]; }

 private:
  AttentionDesc shape_;
  std::vector<float> frequencies_;
  Buffer device_frequencies_;
  std::vector<AttentionChoice> kinds_;
  std::vector<int> kind_of_;
};

}  // namespace quire
