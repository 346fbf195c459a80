// Turning a fusion off adds one launch at each of its sites, and changes the logits by no more than rounding.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "app/load.h"
#include "checkpoint/checkpoint.h"
#include "runner/harness.h"
#include "runner/tiny_fp8.h"

namespace quire {
namespace {

constexpr int kPrompt = 100;
constexpr int kOutput = 28;

double relative_error(const std::vector<float>& expected, const std::vector<float>& actual) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual.at(i) - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

struct Switch {
  const char* name;
  bool ModelOptions::* on;
  int sites_in_a_layer;
};

constexpr Switch kSwitches[] = {{"fuse_attn_quant", &ModelOptions::fuse_attn_quant, 1},
                                {"fuse_norm_quant", &ModelOptions::fuse_norm_quant, 2},
                                {"fuse_act_quant", &ModelOptions::fuse_act_quant, 1}};

class Fusions : public OnDevice {
 protected:
  // Of a prompt, and then of decode steps that replay as graphs.
  static std::vector<float> logits(const Checkpoint& checkpoint, ModelOptions options) {
    options.enforce_eager = false;
    const auto runner = load_runner(checkpoint, options, 1);
    Request request{.prompt = random_tokens(kPrompt, 1), .max_tokens = kOutput};
    request.forced = random_tokens(kOutput, 2);
    request.logits = Logits::all;
    Outcome outcome = run(*runner, options, {request});
    EXPECT_EQ(runner->counts().replays, kOutput - 1);
    EXPECT_EQ(std::ssize(outcome.logits[0]), (kPrompt + kOutput - 1) * runner->capacity().vocab_size);
    return std::move(outcome.logits[0]);
  }

  // In the pass of one sequence with so many tokens.
  static int launches(const Checkpoint& checkpoint, const ModelOptions& options, int tokens) {
    std::unique_ptr<Backend> owned = open_backend(options.device, options.kernel_tier);
    Backend& backend = *owned;
    const auto runner = load_runner(checkpoint, options, 1, std::move(owned));
    const StepPlan plan{.admitted = {{.tokens = random_tokens(tokens, 3), .prompt_length = tokens}},
                        .blocks = {{.block = 1}},
                        .work = {{.tokens = tokens, .length_bound = tokens, .sample = true}}};
    return backend.count_launches([&] { runner->forward(plan); });
  }

  static void expect_only_launches_change(const Checkpoint& checkpoint, ModelOptions fused, const LayerDesc& layer) {
    const std::vector<float> original = logits(Checkpoint(tiny_folder()), plain());
    std::vector<KernelTier> tiers{open_backend(fused.device, {})->info().tier};
    if (tiers[0] == KernelTier::sm90) tiers.push_back(KernelTier::sm80);

    for (const KernelTier tier : tiers) {
      fused.kernel_tier = tier;
      const ActFormat::Kind input = open_backend(fused.device, tier)->select(layer).input.kind;
      ASSERT_TRUE(input == layer.input.kind || tier == KernelTier::sm80);
      const std::vector<float> expected = logits(checkpoint, fused);
      const double fp8_error = relative_error(original, expected);
      EXPECT_LT(fp8_error, 0.3);

      for (const Switch& fusion : kSwitches) {
        SCOPED_TRACE(fmt::format("{} on tier {}", fusion.name, tier));
        ModelOptions unfused = fused;
        unfused.*fusion.on = false;

        // A token's scale needs its whole row, so a GPU's attention and gated product leave it to a second kernel.
        const bool second_pass =
            fusion.on != &ModelOptions::fuse_norm_quant && input == ActFormat::fp8_token && tier != KernelTier::cpu;
        const int sites = input == ActFormat::wide || second_pass ? 0 : fusion.sites_in_a_layer;
        for (const int tokens : {1, 16}) {
          const int before = launches(checkpoint, fused, tokens);
          const int after = launches(checkpoint, unfused, tokens);
          fmt::print("{}, {} off, {} tokens: {} launches for {}\n", tier, fusion.name, tokens, after, before);
          EXPECT_EQ(after - before, sites * checkpoint.config().layers) << tokens << " tokens";
        }

        // Unfused, a value is rounded to the model's type on its way to FP8, which moves a few to the next code. The
        // CPU rounds so when fused too.
        const std::vector<float> actual = logits(checkpoint, unfused);
        const double change = relative_error(expected, actual);
        fmt::print("{}, {} off: logits move by {:.2e}; FP8 moves them by {:.2e}\n", tier, fusion.name, change,
                   fp8_error);
        EXPECT_LE(change, tier == KernelTier::cpu || input == ActFormat::wide ? 0 : fp8_error);
        EXPECT_LE(relative_error(original, actual), 1.1 * fp8_error);
      }
    }
  }

  static LayerDesc layer(WeightFormat weights, ActFormat input) {
    return {.outputs = 256, .inputs = 128, .dtype = GetParam().dtype, .weights = weights, .input = input};
  }
};

TEST_P(Fusions, WithStaticScales) {
  expect_only_launches_change(tiny_fp8(WeightFormat::fp8_tensor), plain(),
                              layer(WeightFormat::fp8_tensor, {ActFormat::fp8_static, 0.5F}));
}

TEST_P(Fusions, WithScalesByToken) {
  ModelOptions options = plain();
  options.quantization = "fp8";
  expect_only_launches_change(Checkpoint(tiny_folder()), options,
                              layer(WeightFormat::fp8_channel, {ActFormat::fp8_token}));
}

INSTANTIATE_TEST_SUITE_P(, Fusions, testing::Values(kCpu, kCpuFp8, kCuda, kCudaFp8), testing::PrintToStringParamName());

}  // namespace
}  // namespace quire
