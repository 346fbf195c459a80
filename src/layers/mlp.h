#pragma once

#include <string>

#include "layers/linear.h"

namespace quire {

// down(silu(gate(x)) * up(x))
class GatedMlp {
 public:
  GatedMlp(Loader& loader, const std::string& name);

  const Linear& first() const { return gate_up_; }
  Tensor operator()(Pass& pass, const Activation& x) const;

 private:
  Linear gate_up_;
  Linear down_;
  bool fused_;
};

}  // namespace quire
