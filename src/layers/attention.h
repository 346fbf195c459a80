#pragma once

#include <string>

#include "layers/attention_group.h"
#include "layers/linear.h"

namespace quire {

// What sets a family's attention apart, beyond its config.
struct AttentionTraits {
  bool qk_norm = false;    // each query and key head is RMS-normalized before it is rotated
  float norm_offset = 0;   // added to the stored weights of those norms
  std::string fused_name;  // of one module for queries, keys and values, if it is not qkv_proj
  std::string out_name = "o_proj";
};

// Causal self-attention with RoPE over the paged cache, and its four projections.
class Attention {
 public:
  // Becomes the next layer of `group`, which must outlive it.
  Attention(Loader& loader, const std::string& name, AttentionGroup& group, const AttentionTraits& traits);

  const Linear& first() const { return qkv_; }
  const Linear& last() const { return out_; }
  Activation operator()(Pass& pass, const Activation& x) const;  // up to the input of `last`

 private:
  void probe_cache(Backend& backend, const Tensor& qkv) const;

  const AttentionGroup* group_;
  const Rotation* rotation_;
  int layer_ = 0;
  Linear qkv_;
  Linear out_;
  Buffer q_norm_;
  Buffer k_norm_;
  float eps_;
  float scale_;
  float soft_cap_;
  bool fused_;
  int offset_positions_;
  Buffer key_offsets_;  // with an FP8 cache and no soft cap; `probe_keys` fills it
  CacheLayer scales_;   // without its pages
};

}  // namespace quire
