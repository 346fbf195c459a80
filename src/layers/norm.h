#pragma once

#include <string>

#include "layers/linear.h"

namespace quire {

// Adds the pending delta to the residual, and RMS-normalizes the sum into the format that `consumer` takes.
class AddNorm {
 public:
  AddNorm(Loader& loader, const std::string& name)
      : weight_(loader.upload(name + ".weight", {loader.checkpoint().config().hidden_size}, DType::f32)),
        eps_(loader.checkpoint().config().eps),
        fused_(loader.precision().fusion.norm) {}

  Activation operator()(Pass& pass, const Hidden& hidden, const Linear& consumer) const {
    const Activation out = consumer.input_in(pass, pass.scratch.input);
    pass.produce(out, fused_, [&](const Activation& to) {
      pass.backend.add_norm(
          {.delta = hidden.delta, .residual = hidden.residual, .weight = weight_.as<float>(), .eps = eps_, .out = to});
    });
    return out;
  }

 private:
  Buffer weight_;
  float eps_;
  bool fused_;
};

}  // namespace quire
