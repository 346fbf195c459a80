#include "layers/attention.h"

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "layers/attention_format.h"
#include "layers/key_probe.h"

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

std::vector<float> take_floats(Loader& loader, const std::string& name, int64_t count) {
  const Tensor tensor = loader.take(name, {count});
  std::vector<float> values(count);
  to_floats(tensor.data, tensor.dtype, values);
  return values;
}

void take_head_weights(Loader& loader, const std::string& name, bool qk_norm, AttentionFacts& facts) {
  const ModelConfig& config = loader.checkpoint().config();
  const int64_t queries = int64_t{config.heads} * config.head_dim;
  const int64_t keys = int64_t{config.kv_heads} * config.head_dim;
  if (qk_norm) {
    facts.queries.norm = take_floats(loader, name + ".q_norm.weight", config.head_dim);
    facts.keys.norm = take_floats(loader, name + ".k_norm.weight", config.head_dim);
  } else if (config.qkv_bias && loader.checkpoint().contains(name + ".qkv_proj.weight")) {
    const std::vector<float> all = take_floats(loader, name + ".qkv_proj.bias", queries + 2 * keys);
    facts.queries.bias.assign(all.begin(), all.begin() + queries);
    facts.keys.bias.assign(all.begin() + queries, all.end() - keys);
  } else if (config.qkv_bias) {
    facts.queries.bias = take_floats(loader, name + ".q_proj.bias", queries);
    facts.keys.bias = take_floats(loader, name + ".k_proj.bias", keys);
  }
}

}  // namespace

Attention::Attention(Loader& loader, const std::string& name, AttentionGroup& group, bool qk_norm)
    : group_(&group),
      qkv_(loader, qkv_spec(loader.checkpoint().config(), name)),
      out_(loader, out_spec(loader.checkpoint().config(), name)),
      eps_(loader.checkpoint().config().eps),
      fused_(loader.precision().fusion.attention),
      offset_positions_(offset_positions(loader.checkpoint().config().max_positions)) {
  const ModelConfig& config = loader.checkpoint().config();
  Backend& backend = loader.backend();
  if (qk_norm) {
    q_norm_ = loader.upload(name + ".q_norm.weight", {config.head_dim}, DType::f32);
    k_norm_ = loader.upload(name + ".k_norm.weight", {config.head_dim}, DType::f32);
  }

  AttentionFacts facts{
      .stored = loader.take_kv_scales(name), .frequencies = group.frequencies(), .max_positions = config.max_positions};
  if (loader.checkpoint().has_weights()) take_head_weights(loader, name, qk_norm, facts);
  AttentionDesc wanted = group.shape();
  if (config.layer_slides[group.layers()]) wanted.window = config.sliding_window.value_or(0);
  wanted.fp8_queries = loader.precision().fp8_queries.value_or(facts.stored.q && wanted.cache_dtype == DType::e4m3 &&
                                                               backend.info().tier == KernelTier::sm90);
  const AttentionFormat format = choose_attention_format(wanted, facts);
  layer_ = group.add(backend, format.layer);
  scales_ = format.scales;
  // A layer with a soft cap or sinks must do without offsets, since those would notice the shift in its scores.
  if (is_fp8(format.layer.cache_dtype)) {
    key_offsets_ = backend.allocate(int64_t{sizeof(float)} * config.kv_heads * config.head_dim);
  }
  loader.record_choice(name, fmt::format("{}; {}", group.choice(layer_).kernel, format.description));
}

void Attention::set_key_offsets(Backend& backend, const Tensor& qkv) const {
  const AttentionDesc& shape = group_->choice(layer_).layer;
  const KeySample keys(backend, qkv, shape, k_norm_, eps_);
  backend.upload(key_offsets_.data(), keys.offsets(group_->frequencies(), offset_positions_).data(),
                 key_offsets_.bytes());

  constexpr double kDeviations = 3;
  const double limit = scales_.k_scale * (shape.cache_dtype == DType::e4m3 ? kE4m3Max : kE5m2Max);
  if (kDeviations * keys.deviation() > limit) {
    log::warning(
        "The keys of layer {} vary by about {:.0f}, and its FP8 cache clips them at {:.0f}: use a 16-bit cache", layer_,
        keys.deviation(), limit);
  }
}

Activation Attention::operator()(Pass& pass, const Activation& x) const {
  const AttentionPlan& plan = pass.plans[pass.probe ? 0 : group_->kind_of(layer_)];
  const AttentionDesc& shape = plan.layer;
  CacheLayer cache = scales_;
  cache.pages = pass.pages[layer_];
  const Tensor qkv = qkv_(pass, x, pass.scratch.projected);
  if (pass.probe && key_offsets_.data()) set_key_offsets(pass.backend, qkv);

  const Tensor q = pass.scratch.queries.view(shape.query_dtype(), pass.batch.tokens, out_.inputs());
  pass.backend.rope_store({.layer = shape,
                           .batch = pass.batch,
                           .qkv = qkv,
                           .frequencies = group_->device_frequencies(),
                           .q_norm = q_norm_.as<float>(),
                           .k_norm = k_norm_.as<float>(),
                           .eps = eps_,
                           .key_offsets = is_fp8(shape.cache_dtype) ? key_offsets_.as<float>() : nullptr,
                           .mix = uses_fp8(shape),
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
                         .workspace = plan.workspace.data(),
                         .out = to});
  });
  return mixed;
}

}  // namespace quire
