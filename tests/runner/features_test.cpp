// A model that needs what a device lacks is refused at load. The CPU stands in for such a device.
#include <gtest/gtest.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/folder.h"
#include "cpu/cpu_backend.h"
#include "models/models.h"

namespace quire {
namespace {

class Features : public FolderTest {
 protected:
  void load(std::string_view type, std::string_view members, const std::vector<Feature>& lacking) const {
    write_config(fmt::format(R"("vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
                                "num_attention_heads": 4{})",
                             members),
                 type);
    const auto backend = cpu::make_backend({.threads = 1});
    for (const Feature feature : lacking) std::erase(const_cast<DeviceInfo&>(backend->info()).features, feature);
    load_model(*backend, Checkpoint(folder_, {.weights = false}), {});
  }
};

TEST_F(Features, EachIsAskedForByTheModelsThatUseIt) {
  struct Case {
    const char* type;
    const char* members;
    Feature feature;
    const char* named;
  };
  const Case cases[] = {{"gpt2", "", Feature::layer_norm, "LayerNorm"},
                        {"opt", "", Feature::activate, "an MLP other than"},
                        {"llama", R"(, "hidden_act": "gelu")", Feature::activate, "an MLP other than"},
                        {"gemma3_text", "", Feature::delta_norm, "a norm on the output"},
                        {"gemma2", "", Feature::cap_logits, "final_logit_softcapping"},
                        {"phi3", R"(, "partial_rotary_factor": 0.5)", Feature::partial_rope, "partial_rotary_factor"}};
  for (const Case& test : cases) {
    for (const char* text : {test.named, "--device cpu runs it"}) {
      expect_error([&] { load(test.type, test.members, {test.feature}); }, text);
    }
  }
}

TEST_F(Features, WhatFoldsIntoWeightsAndScalesNeedsNone) {
  const std::vector<Feature> all = cpu::make_backend({.threads = 1})->info().features;
  EXPECT_NO_THROW(load("granite", R"(, "residual_multiplier": 0.2, "logits_scaling": 8)", all));
  EXPECT_NO_THROW(load("phi3", "", all));
  EXPECT_NO_THROW(load("llama", R"(, "rope_scaling": {"type": "yarn", "factor": 4})", all));
}

}  // namespace
}  // namespace quire
