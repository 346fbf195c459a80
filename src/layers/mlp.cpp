#include "layers/mlp.h"

#include "base/error.h"

namespace quire {
namespace {

Linear::Spec gate_up_spec(const ModelConfig& config, const std::string& name) {
  if (config.activation != "silu" && config.activation != "swish") {
    fail("hidden_act is '{}' in config.json, but Quire has only silu", config.activation);
  }
  return {.parent = name,
          .parts = {{"gate_proj", config.intermediate_size}, {"up_proj", config.intermediate_size}},
          .inputs = config.hidden_size,
          .bias = config.mlp_bias,
          .gated = true};
}

Linear::Spec down_spec(const ModelConfig& config, const std::string& name) {
  return {.parent = name,
          .parts = {{"down_proj", config.hidden_size}},
          .inputs = config.intermediate_size,
          .bias = config.mlp_bias};
}

}  // namespace

GatedMlp::GatedMlp(Loader& loader, const std::string& name)
    : gate_up_(loader, gate_up_spec(loader.checkpoint().config(), name)),
      down_(loader, down_spec(loader.checkpoint().config(), name)),
      fused_(loader.precision().fusion.activation) {}

Tensor GatedMlp::operator()(Pass& pass, const Activation& x) const {
  const Activation gated = down_.input_in(pass, pass.scratch.gated);
  pass.produce(gated, fused_, [&](const Activation& to) {
    pass.backend.gated_linear({.in = x,
                               .weight = &gate_up_.weight(),
                               .scratch = pass.rows(pass.scratch.projected, gate_up_.outputs()),
                               .out = to});
  });
  return down_(pass, gated, pass.scratch.delta);
}

}  // namespace quire
