#include "layers/attention.h"

#include <cmath>

#include "base/error.h"
#include "layers/rope.h"

namespace quire {
namespace {

Linear::Spec qkv_spec(const ModelConfig& config, const std::string& name) {
  const int64_t kv_width = int64_t{config.kv_heads} * config.head_dim;
  return {.parent = name,
          .parts = {{"q_proj", int64_t{config.heads} * config.head_dim}, {"k_proj", kv_width}, {"v_proj", kv_width}},
          .inputs = config.hidden_size,
          .bias = config.qkv_bias};
}

Linear::Spec out_spec(const ModelConfig& config, const std::string& name) {
  return {.parent = name,
          .parts = {{"o_proj", config.hidden_size}},
          .inputs = int64_t{config.heads} * config.head_dim,
          .bias = config.out_bias};
}

}  // namespace

AttentionGroup::AttentionGroup(Loader& loader) {
  const ModelConfig& config = loader.checkpoint().config();
  const Precision& precision = loader.precision();
  choice_ = loader.backend().select(AttentionDesc{.heads = config.heads,
                                                  .kv_heads = config.kv_heads,
                                                  .head_size = config.head_dim,
                                                  .dtype = precision.dtype,
                                                  .cache_dtype = precision.cache_dtype,
                                                  .block_tokens = precision.block_tokens});
  const std::vector<float> frequencies = rope_frequencies(config.rope, config.head_dim);
  frequencies_ = loader.backend().allocate(std::ssize(frequencies) * int64_t{sizeof(float)});
  loader.backend().upload(frequencies_.data(), frequencies.data(), frequencies_.bytes());
}

void AttentionGroup::plan(Pass& pass) const {
  pass.backend.plan_attention({.layer = choice_.layer, .batch = pass.batch, .workspace = pass.attention_workspace});
}

Attention::Attention(Loader& loader, const std::string& name, const AttentionGroup& group, int layer, bool qk_norm)
    : group_(&group),
      layer_(layer),
      qkv_(loader, qkv_spec(loader.checkpoint().config(), name)),
      out_(loader, out_spec(loader.checkpoint().config(), name)),
      eps_(loader.checkpoint().config().eps),
      fused_(loader.precision().fusion.attention) {
  const AttentionDesc& shape = group.choice().layer;
  if (qk_norm) {
    q_norm_ = loader.upload(name + ".q_norm.weight", {shape.head_size}, DType::f32);
    k_norm_ = loader.upload(name + ".k_norm.weight", {shape.head_size}, DType::f32);
  }
  const KvScales scales = loader.take_kv_scales(name);
  k_scale_ = scales.k;
  v_scale_ = scales.v;

  std::string choice = fmt::format("{}; {} cache", group.choice().kernel, shape.cache_dtype);
  if (shape.cache_dtype == DType::e4m3) {
    choice += scales.source.empty() ? ", scales of 1 (the checkpoint stores none)" : ", scales from " + scales.source;
  }
  loader.record_choice(name, choice);
}

Tensor Attention::operator()(Pass& pass, const Activation& x) const {
  const AttentionDesc& shape = group_->choice().layer;
  const CacheLayer cache{.pages = pass.pages[layer_], .k_scale = k_scale_, .v_scale = v_scale_};
  const Tensor q = pass.rows(pass.scratch.queries, out_.inputs());
  pass.backend.rope_store({.layer = shape,
                           .batch = pass.batch,
                           .qkv = qkv_(pass, x, pass.scratch.projected),
                           .frequencies = group_->frequencies(),
                           .q_norm = q_norm_.as<float>(),
                           .k_norm = k_norm_.as<float>(),
                           .eps = eps_,
                           .cache = cache,
                           .q = q});
  const Activation mixed = out_.input_in(pass, pass.scratch.input);
  pass.produce(mixed, fused_, [&](const Activation& to) {
    pass.backend.attend({.layer = shape,
                         .batch = pass.batch,
                         .tables = pass.tables,
                         .q = q,
                         .scale = 1 / std::sqrt(static_cast<float>(shape.head_size)),
                         .cache = cache,
                         .workspace = pass.attention_workspace,
                         .out = to});
  });
  return out_(pass, mixed, pass.scratch.delta);
}

}  // namespace quire
