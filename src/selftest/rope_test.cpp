#include <algorithm>
#include <vector>

#include "selftest/attention_batches.h"
#include "selftest/fixture.h"

namespace quire::test {
namespace {

TEST_P(Ops, RopeStoreF7RoundsAndSaturates) {
  for (AttentionDesc desc : layers(backend(), dtype())) {
    if (!is_fp8(desc.cache_dtype)) desc.cache_dtype = desc.head_size == 64 ? DType::e4m3 : DType::e5m2;
    const float least = desc.cache_dtype == DType::e4m3 ? 0x1p-9F : 0x1p-16F;  // the largest code then stands for 0.875
    const std::vector<Shape> shapes = {{0, 21}, {50, 1}};
    run(backend(), "round", {.layer = desc, .on_grid = false, .k_scale = 0.125F, .v_scale = 32}, shapes);
    run(backend(), "saturate",
        {.layer = desc, .on_grid = false, .k_scale = 2 * least, .v_scale = least, .q_scale = 0x1p-8F}, shapes);
  }
}

TEST_P(Ops, RopeStoreRotatesAndNormalizes) {
  const std::vector<Shape> shapes = {{0, 35}, {100, 1}, {17, 4}};
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "rotate", {.layer = desc, .rotate = true}, shapes);
    run(backend(), "norm", {.layer = desc, .norm = true}, shapes);
    run(backend(), "both", {.layer = desc, .rotate = true, .norm = true}, shapes);
  }
}

TEST_P(Ops, RopeStoreTurnsPartOfAHead) {
  backend().require(Feature::partial_rope);
  const std::vector<Shape> shapes = {{0, 5}, {20, 1}};
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "most", {.layer = desc, .rotate = true, .rotated = desc.head_size * 3 / 4, .q_gain = 1.25F}, shapes);
    run(backend(), "few",
        {.layer = desc, .rotate = true, .norm = true, .key_offsets = true, .mix = true, .sinks = 2, .rotated = 6},
        shapes);
  }
  // As Phi-4-mini, in a prompt long enough that a GPU's block takes several tokens.
  const AttentionDesc desc = layer(dtype(), true, 3, 1, 128, 16);
  run(backend(), "many",
      {.layer = desc, .rotate = true, .key_offsets = true, .mix = true, .rotated = 96, .q_gain = 1.25F},
      {{0, gpu() ? 301 : 9}, {40, 1}});
}

// A GPU's block then takes several tokens, and the last block fewer.
TEST_P(Ops, RopeStoreManyTokens) {
  for (const int tokens : {gpu() ? 301 : 9, gpu() ? 1022 : 30}) {
    const AttentionDesc desc = layer(dtype(), true, 2, 1, tokens % 2 == 0 ? 80 : 128, 16);
    run(backend(), "many", {.layer = desc, .rotate = true, .key_offsets = true, .mix = true}, {{0, tokens}, {40, 1}});
  }
}

// A GPU's blocks then share out the heads, and the last has fewer.
TEST_P(Ops, RopeStoreManyHeads) {
  const AttentionDesc desc = layer(dtype(), true, 65, 5, 128, 16);
  for (const int tokens : {2, gpu() ? 259 : 5}) {
    run(backend(), "heads", {.layer = desc, .rotate = true, .norm = true, .key_offsets = true, .mix = true},
        {{0, tokens}, {40, 1}});
  }
}

// Fast sines are far off at these angles.
TEST_P(Ops, RopeStoreAtLatePositions) {
  PagedModel model(backend(), {.layer = layer(dtype(), true, 3, 1, 64, 128), .rotate = true}, {131072});
  model.skip_to(0, 131067);
  const std::vector<Work> work = {{0, 5}};
  const auto step = model.make_step(work);
  model.load(step, work);
  model.enqueue_store(step);
  model.expect_queries("late", step);
  model.expect_pages("late");
}

TEST_P(Ops, RopeStoreSubtractsOffsetsAndMixes) {
  const std::vector<Shape> shapes = {{0, gpu() ? 35 : 5}, {gpu() ? 100 : 20, 1}};
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    // Only a sink or a soft cap notices an offset that is left out.
    run(backend(), "offsets", {.layer = desc, .rotate = true, .key_offsets = true, .sinks = 2}, shapes);
    run(backend(), "mix", {.layer = desc, .rotate = true, .mix = true}, shapes);
  }
  for (const AttentionDesc& desc : every_layer(backend(), dtype())) {
    run(backend(), "all", {.layer = desc, .rotate = true, .norm = true, .key_offsets = true, .mix = true, .sinks = 2},
        shapes);
  }
}

// Against the device's own plain result, so that it does not rest on the reference's transform.
TEST_P(Ops, RopeStoreOffsetsAndMixLeaveAttentionAsItWas) {
  for (const int head_size : kHeadSizes) {
    const auto result = [&](bool key_offsets, bool mix) {
      const AttentionDesc desc = layer(dtype(), false, 4, 2, head_size, 16);
      PagedModel model(backend(), {.layer = desc, .rotate = true, .key_offsets = key_offsets, .mix = mix}, {20});
      const std::vector<Work> work = {{0, 20}};
      const auto step = model.make_step(work);
      model.load(step, work);
      model.enqueue(step);
      return Device(backend()).read(step.outs[0].values);
    };
    const Matrix plain = result(false, false);
    expect_close(fmt::format("mix, heads of {}", head_size), result(false, true), plain, 2 * tolerance(dtype()));
    expect_close(fmt::format("both, heads of {}", head_size), result(true, true), plain, 2 * tolerance(dtype()));
  }
}

}  // namespace
}  // namespace quire::test
