#pragma once

#include <memory>

#include "layers/loader.h"
#include "layers/model.h"

namespace quire {

// What sets a relative of Llama apart, beyond the sizes and biases in its config.
struct LlamaTraits {
  bool qk_norm = false;
};

std::unique_ptr<Model> load_llama(Loader& loader, const LlamaTraits& traits);

}  // namespace quire
