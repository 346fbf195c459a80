#pragma once

#include <span>
#include <vector>

#include "layers/model.h"

namespace quire {

inline constexpr int kProbeTokens = 128;  // one block

// If any layer has an FP8 cache, runs fixed tokens through the model, so that those layers can set their key offsets.
// The pass has memory of its own and attends in the model's type, so no limit, block size or large key bears on it.
void probe_keys(Backend& backend, const Model& model);

// One layer's keys in that pass, after any norm and before the rotation.
class KeySample {
 public:
  // `qkv` and `norm`, which may be empty, are on the device.
  KeySample(Backend& backend, const Tensor& qkv, const AttentionDesc& layer, const Buffer& norm, float eps);

  // [kv_heads, head_size]: the mean key once it is rotated, over the first so many positions. All are finite.
  std::vector<float> offsets(std::span<const float> frequencies, int positions) const;

  // The standard deviation of the channels of the head that has the largest.
  double deviation() const { return deviation_; }

 private:
  int head_size_;
  std::vector<double> means_;
  double deviation_ = 0;
};

}  // namespace quire
