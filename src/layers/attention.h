#pragma once

#include <string>

#include "layers/linear.h"

namespace quire {

// What all the attention layers of a model have in common: the kernel and the rotation.
class AttentionGroup {
 public:
  explicit AttentionGroup(Loader& loader);

  const AttentionChoice& choice() const { return choice_; }
  const float* frequencies() const { return frequencies_.as<float>(); }

  // Once a pass, before the first layer.
  void plan(Pass& pass) const;

 private:
  AttentionChoice choice_;
  Buffer frequencies_;
};

// Causal self-attention with RoPE over the paged cache, and its four projections.
class Attention {
 public:
  // `group` must outlive the layer. With `qk_norm`, each query and key head is RMS-normalized before it is rotated.
  Attention(Loader& loader, const std::string& name, const AttentionGroup& group, int layer, bool qk_norm);

  const Linear& first() const { return qkv_; }
  Tensor operator()(Pass& pass, const Activation& x) const;

 private:
  const AttentionGroup* group_;
  int layer_;
  Linear qkv_;
  Linear out_;
  Buffer q_norm_;
  Buffer k_norm_;
  float eps_;
  bool fused_;
  float k_scale_ = 1;
  float v_scale_ = 1;
};

}  // namespace quire
