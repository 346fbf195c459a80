#pragma once

#include <string>

#include "layers/attention_group.h"
#include "layers/linear.h"

namespace quire {

// Causal self-attention with RoPE over the paged cache, and its four projections.
class Attention {
 public:
  // Becomes the next layer of `group`, which must outlive it. With `qk_norm`, each query and key head is
  // RMS-normalized before it is rotated.
  Attention(Loader& loader, const std::string& name, AttentionGroup& group, bool qk_norm);

  const Linear& first() const { return qkv_; }
  const Linear& last() const { return out_; }
  Activation operator()(Pass& pass, const Activation& x) const;  // up to the input of `last`

 private:
  void set_key_offsets(Backend& backend, const Tensor& qkv) const;

  const AttentionGroup* group_;
  int layer_ = 0;
  Linear qkv_;
  Linear out_;
  Buffer q_norm_;
  Buffer k_norm_;
  float eps_;
  bool fused_;
  int offset_positions_;
  Buffer key_offsets_;  // with an FP8 cache; `probe_keys` fills it
  CacheLayer scales_;   // without its pages
};

}  // namespace quire
