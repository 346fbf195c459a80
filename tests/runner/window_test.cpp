// How layers are dealt to cache groups, and that giving back the blocks behind a window changes no result.
#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "app/load.h"
#include "checkpoint/checkpoint.h"
#include "runner/cache_layout.h"
#include "runner/harness.h"

namespace quire {
namespace {

constexpr int64_t kPage = 4096;
constexpr CacheRules kLong{.model_len = 32768};

// Every `period`-th layer has no window, and the rest have one of 1,024.
std::vector<AttentionChoice> layers_of(int count, int period) {
  std::vector<AttentionChoice> layers(count, {.layer = {.block_tokens = 64}, .page_bytes = kPage});
  for (int i = 0; i < count; ++i) layers[i].layer.window = (i + 1) % period == 0 ? 0 : 1024;
  return layers;
}

// Each group's layers, negative if it has a window.
std::vector<int> sizes(const CacheLayout& layout) {
  std::vector<int> sizes;
  sizes.reserve(layout.groups.size());
  for (const CacheSpec& group : layout.groups) sizes.push_back(group.window ? -group.layers : group.layers);
  return sizes;
}

TEST(CacheLayout, GroupsFollowTheShareOfLayersWithAWindow) {
  EXPECT_EQ(sizes(lay_out_cache(layers_of(32, 1), kLong)), std::vector{32});
  EXPECT_EQ(sizes(lay_out_cache(layers_of(32, 99), kLong)), std::vector{-32});
  EXPECT_EQ(sizes(lay_out_cache(layers_of(42, 2), kLong)), (std::vector{21, -21}));
  EXPECT_EQ(sizes(lay_out_cache(layers_of(48, 6), kLong)), (std::vector{8, -8, -8, -8, -8, -8}));
  EXPECT_EQ(sizes(lay_out_cache(layers_of(34, 6), kLong)), (std::vector{5, -5, -5, -5, -5, -5, -4}));
  EXPECT_EQ(sizes(lay_out_cache(layers_of(62, 6), kLong)), (std::vector{10, -9, -9, -9, -9, -8, -8}));
}

TEST(CacheLayout, OneGroupKeepsAllIfAskedOrIfNothingWouldBeSaved) {
  EXPECT_EQ(sizes(lay_out_cache(layers_of(42, 2), {.model_len = 32768, .hybrid = false})), std::vector{42});
  EXPECT_EQ(sizes(lay_out_cache(layers_of(32, 99), {.model_len = 32768, .hybrid = false})), std::vector{-32});
  EXPECT_EQ(sizes(lay_out_cache(layers_of(32, 99), {.model_len = 1024})), std::vector{32});
  std::vector<AttentionChoice> layers = layers_of(30, 1);
  layers.back().layer.window = 1024;
  EXPECT_EQ(sizes(lay_out_cache(layers, kLong)), std::vector{30});
}

TEST(CacheLayout, BatchInvarianceKeepsTheStartOfATile) {
  EXPECT_EQ(lay_out_cache(layers_of(2, 99), kLong).groups[0].window, 1024);
  EXPECT_EQ(lay_out_cache(layers_of(2, 99), {.model_len = 32768, .batch_invariant = true}).groups[0].window, 1215);
}

TEST(CacheLayout, OnlyEqualPagesOfDifferentGroupsOverlap) {
  for (const int period : {1, 2, 3, 6}) {
    std::vector<AttentionChoice> layers = layers_of(26, period);
    for (const int wide : {0, 1, 2, 17}) layers[wide].page_bytes *= 2;
    const CacheLayout layout = lay_out_cache(layers, kLong);
    EXPECT_EQ(layout.groups.size() > 1, period > 1);
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto [group, offset] = layout.layers[i];
      EXPECT_LE(offset + layers[i].page_bytes, layout.block_bytes);
      EXPECT_EQ(layout.groups[group].window.value_or(0), layers[i].layer.window);
      for (size_t j = 0; j < i; ++j) {
        const CacheLayout::Place other = layout.layers[j];
        if (offset + layers[i].page_bytes <= other.offset || other.offset + layers[j].page_bytes <= offset) continue;
        EXPECT_TRUE(other.group != group && other.offset == offset && layers[j].page_bytes == layers[i].page_bytes);
      }
    }
  }
}

class Windows : public OnDevice {
 protected:
  static constexpr int kLength = 640;

  // The tiny model, with a window of 50 in its first layer and perhaps in its second.
  static std::unique_ptr<Runner> load(const ModelOptions& options, std::string_view second) {
    const std::string overrides = fmt::format(
        R"({{"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 50,
             "layer_types": ["sliding_attention", "{}"]}})",
        second);
    return load_runner(Checkpoint(tiny_folder(), {.hf_overrides = overrides}), options,
                       options.async_scheduling ? 2 : 1);
  }

  // The last two share a prefix that is long enough for a GPU to read it once.
  static std::vector<Request> workload() {
    std::vector<Request> requests;
    for (const int length : {1, 2, 49, 50, 51, 150, 500, 520}) {
      requests.push_back({.id = requests.size(),
                          .prompt = random_tokens(length, std::min(length, 500)),
                          .max_tokens = 100,
                          .forced = random_tokens(100, length + 1000),
                          .logits = Logits::outputs});
    }
    return requests;
  }

  // Each request runs alone and in one piece, and then all in the smallest cache that the start accepts.
  static std::pair<Outcome, Outcome> alone_and_crowded(std::string_view second, bool batch_invariant) {
    ModelOptions options = plain();
    options.max_model_len = options.max_num_batched_tokens = kLength;
    options.block_size = 16;
    options.batch_invariant = batch_invariant;
    options.disable_hybrid_kv_cache_manager = true;
    Outcome alone = run(*load(options, second), options, workload());

    options.disable_hybrid_kv_cache_manager = options.enforce_eager = false;
    options.enable_prefix_caching = options.enable_chunked_prefill = options.async_scheduling = true;
    options.max_num_seqs = 8;
    options.max_num_batched_tokens = 72;
    const std::vector<CacheSpec> groups = load(options, second)->capacity().groups;
    options.num_gpu_blocks_override = context_blocks(groups, kLength, 72);
    EXPECT_LT(*options.num_gpu_blocks_override, std::ssize(groups) * 620 / 16);
    Outcome crowded = run(*load(options, second), options, workload());
    EXPECT_GT(crowded.stats.preemptions, 0);
    return {std::move(alone), std::move(crowded)};
  }
};

INSTANTIATE_TEST_SUITE_P(, Windows, testing::Values(kCpu, kCpuFp8, kCuda, kCudaFp8), testing::PrintToStringParamName());

TEST_P(Windows, A3ReusedBlocksChangeNoLogits) {
  for (const char* second : {"sliding_attention", "full_attention"}) {
    const auto [alone, crowded] = alone_and_crowded(second, false);
    double total = 0;
    for (size_t i = 0; i < alone.logits.size(); ++i) total += total_kl(alone.logits[i], crowded.logits[i], 512);
    EXPECT_LE(report(second, total / static_cast<double>(alone.stats.output_tokens)), GetParam().max_kl);
  }
}

TEST_P(Windows, A3S6NorABitOfThemInBatchInvariantMode) {
  if (open_backend(GetParam().device, {}, false)->info().tier == KernelTier::sm80) GTEST_SKIP() << "it needs Hopper";
  for (const char* second : {"sliding_attention", "full_attention"}) {
    const auto [alone, crowded] = alone_and_crowded(second, true);
    EXPECT_TRUE(alone.logits == crowded.logits) << second;
  }
}

}  // namespace
}  // namespace quire
