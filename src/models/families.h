#pragma once

#include <memory>
#include <string>

#include "layers/experts.h"
#include "models/decoder.h"

namespace quire {

// What sets a relative of Llama apart, beyond its config.
struct LlamaTraits {
  AttentionTraits attention;
  NormTraits norm;
  double embedding_gain = 1;
  float logit_gain = 1;
  std::string experts_module = "mlp";  // in the layers that have experts
  ExpertNames experts;
};

std::unique_ptr<Model> load_llama(Loader& loader, const LlamaTraits& traits);
std::unique_ptr<Model> load_mixtral(Loader& loader);
std::unique_ptr<Model> load_granite(Loader& loader);
std::unique_ptr<Model> load_gemma(Loader& loader);
std::unique_ptr<Model> load_gpt2(Loader& loader);
std::unique_ptr<Model> load_opt(Loader& loader);

}  // namespace quire
