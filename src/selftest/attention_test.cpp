#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "cuda/cuda_backend.h"
#include "selftest/attention_batches.h"
#include "selftest/attention_rig.h"
#include "selftest/fixture.h"
#include "selftest/watchdog.h"

namespace quire::test {
namespace {

TEST_P(Ops, AttendPrefill) {
  std::vector<Shape> shapes = {{0, 1}, {0, 2}, {0, 15}, {0, 16}, {0, 17}, {0, 33}, {0, 65}};
  if (gpu()) shapes.insert(shapes.end(), {{0, 63}, {0, 64}, {0, 127}, {0, 128}, {0, 129}, {0, 257}});
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "many", {desc}, shapes);
    run(backend(), "one", {desc}, {{0, gpu() ? 777 : 131}});
  }
}

TEST_P(Ops, AttendDecode) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "first token", {desc}, decodes({1}));
    run(backend(), "edges", {desc}, decodes({1, 2, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 257}));
  }
}

TEST_P(Ops, AttendShortQueries) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    for (int query = 2; query <= 8; query += gpu() ? 1 : 3) {
      run(backend(), "short", {desc}, {{0, query}, {13, query}, {63, query}, {40, 1}, {gpu() ? 1021 : 125, query}});
    }
  }
}

TEST_P(Ops, AttendMixed) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "mixed", {desc},
        {{200, 1}, {0, 70}, {5, 1}, {61, 3}, {100, 29}, {0, 1}, {gpu() ? 3000 : 300, 1}, {gpu() ? 2047 : 47, 18}});
  }
}

TEST_P(Ops, AttendEveryTypeAndHeadSize) {
  for (const AttentionDesc& desc : every_layer(backend(), dtype())) {
    run(backend(), "mixed", {desc}, {{gpu() ? 120 : 30, gpu() ? 70 : 9}, {gpu() ? 900 : 3, 1}, {14, 3}});
  }
}

TEST_P(Ops, AttendLongRaggedDecode) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "alone", {desc}, decodes({gpu() ? 8193 : 2049}));
    if (!gpu()) continue;
    run(backend(), "ragged", {desc}, decodes({3, 20000, 700, 1, 4096}));
    run(backend(), "drafts", {desc}, decodes({4094, 9}, 4));
  }
}

TEST_P(Ops, AttendHundredsOfSequences) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    std::vector<int> lengths(gpu() ? 601 : 201);
    for (int& length : lengths) length = 1 + random_.below(gpu() ? 30 : 10);
    lengths[150] = 1500;
    std::vector<Shape> shapes = decodes(lengths);
    run(backend(), "decodes", {desc}, shapes);
    if (!gpu()) continue;
    shapes[300].query = 100;
    run(backend(), "with a prefill", {desc}, shapes);
  }
}

// More work than a GPU has room for at once, so that its blocks each take several items.
TEST_P(Ops, AttendManyLongSequences) {
  const bool fp8 = dtype() == DType::bf16;
  std::vector<Shape> shapes(gpu() ? 90 : 4);
  for (Shape& shape : shapes) {
    shape = {random_.below(gpu() ? 900 : 200), random_.below(2) == 0 ? 1 : 9 + random_.below(8)};
  }
  run(backend(), "ragged", {layer(dtype(), fp8, 16, 8, 64, 32)}, shapes);
}

// Scores far beyond what exp can take, unless the maximum is subtracted.
TEST_P(Ops, AttendLargeScores) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "sharp", {.layer = desc, .sharpness = 40}, {{0, 20}, {gpu() ? 2000 : 200, 1}});
  }
}

TEST_P(Ops, AttendF1ChunksOnCachedContext) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    PagedModel model(backend(), {.layer = desc, .k_scale = 0.25F, .v_scale = 0.5F}, {180});
    for (const int chunk : {37, 27, 1, 70, 5, 1}) model.run("chunk", {{0, chunk}});
  }
}

TEST_P(Ops, AttendA2AnyHeadRatio) {
  const std::vector<AttentionDesc> all = layers(backend(), dtype());
  size_t turn = 0;
  for (const int ratio : {1, 3, 4, 5, 6, 7, 8, 16, 64}) {
    for (int variant = 0; variant < (gpu() && ratio < 64 ? 2 : 1); ++variant, ++turn) {
      const int kv_heads = ratio < 16 ? 3 : gpu() ? 2 : 1;
      AttentionDesc desc = all[(turn + turn / all.size()) % all.size()];
      desc.heads = ratio * kv_heads;
      desc.kv_heads = kv_heads;
      run(backend(), "decode", {desc}, decodes({70, 1, gpu() ? 900 : 17}));
      run(backend(), "mixed", {desc}, {{0, gpu() ? 45 : 7}, {33, 1}, {14, 3}});
      std::vector<Shape> drafts;
      for (int query = 1; query <= 8; query += gpu() || ratio < 16 ? 1 : 7) {
        drafts.push_back({gpu() && query % 5 == 2 ? 900 + query : 3 * query, query});
      }
      run(backend(), "1 to 8 tokens", {desc}, drafts);
    }
  }
}

TEST_P(Ops, AttendA1LastPagesOfALargePool) {
  for (AttentionDesc desc : layers(backend(), dtype())) {
    desc.block_tokens = 16;
    // 2^32 elements as well as bytes, if the GPU has room.
    int64_t bytes = int64_t{gpu() ? size_of(desc.cache_dtype) : 1} << 32;
    if (!has_room(backend(), bytes)) bytes = int64_t{1} << 32;
    if (!has_room(backend(), bytes)) GTEST_SKIP() << "too little free memory for pages past 2^32 bytes";
    const int64_t blocks = bytes / backend().select(desc).page_bytes;
    const PagedOptions options{.layer = desc, .first_block = static_cast<int>(std::max<int64_t>(blocks, 65536) + 7)};
    PagedModel model(backend(), options, {24, 6});
    model.run("prefill", {{0, 21}, {1, 3}});
    model.run("decode", {{1, 1}, {0, 1}});
  }
}

TEST_P(Ops, AttendA5PaddingChangesNothing) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "3 in 4", {desc}, decodes({40, 300, 7}), 1, 1);
    run(backend(), "1 in 64", {desc}, decodes({90}), 63, 63);
    run(backend(), "mixed", {desc}, {{0, 19}, {30, 1}, {9, 5}}, 2, 39);
  }
}

TEST_P(Ops, AttendA6GraphFollowsTheBatch) {
  constexpr int kRows = 12;
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    for (const int query : {1, 5}) {
      const int growth = gpu() ? 5000 : 300;
      std::vector<int> capacities(kRows, 100);
      capacities[0] += growth;
      PagedOptions options{desc};
      if (query > 1 && desc.block_tokens == 32) {
        options.layer.window = growth / 2;
        options.sinks = 2;
      }
      PagedModel model(backend(), options, capacities);
      std::vector<Work> context(kRows);
      for (int row = 0; row < kRows; ++row) context[row] = {row, 1 + row * 5};
      model.store(context);

      // Nothing is loaded yet, so a capture that ran its ops would follow wild indices.
      const auto step = model.make_step(std::vector<Work>(kRows, {.tokens = query}));
      const Graph graph = backend().capture([&] { model.enqueue(step); });
      int replay = 0;
      for (const int seqs : {3, 12, 1, 7, 1, 12, 2}) {
        if (replay == 3) model.store({{0, growth}});
        std::vector<Work> work(seqs);
        for (int i = 0; i < seqs; ++i) work[i] = {(i * 5 + (replay == 6 ? 1 : 0)) % kRows, 1 + random_.below(query)};
        model.load(step, work);
        graph();
        model.expect_results(fmt::format("replay {}", replay++), step);
        if (seqs != 7) continue;
        // An eager batch with other bounds leaves its own plan in the same workspace.
        const std::vector<Work> chunk = {{0, 9}, {4, 1}};
        auto eager = model.make_step(chunk);
        eager.workspace = step.workspace;
        model.load(eager, chunk);
        model.enqueue(eager);
        model.expect_results("between replays", eager);
      }
      model.expect_pages("replays");
    }
  }
}

TEST_P(Ops, AttendF7NanStaysInItsSequence) {
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    PagedModel model(backend(), {desc}, {40, 40, 40});
    model.store({{0, 20}, {1, 9}, {2, 33}});
    model.run("decode", {{0, 1}, {1, 1, true}, {2, 1}});
    model.run("mixed", {{0, 11}, {1, 2}, {2, 1}});
  }
}

TEST_P(Ops, AttendA3WindowEdges) {
  const std::vector<AttentionDesc> all = layers(backend(), dtype());
  size_t turn = 0;
  for (const int window : gpu() ? std::vector{1, 2, 16, 37, 64, 128, 150} : std::vector{1, 16, 21}) {
    for (int variant = 0; variant < (gpu() ? 3 : 1); ++variant) {
      AttentionDesc desc = all[turn++ % all.size()];
      desc.window = window;
      const std::vector<int> lengths = {std::max(1, window - 1), window, window + 1, 3 * window};
      std::vector<Shape> prompts = {{0, 40}};
      for (const int length : lengths) prompts.push_back({0, length});
      run(backend(), "prompts", {desc}, prompts);
      run(backend(), "decodes", {desc}, decodes(lengths));
      run(backend(), "drafts", {desc}, decodes({std::max(1, window - 2), window + 15, window + 127, 3 * window}, 5));
    }
  }
}

TEST_P(Ops, AttendA3ChunksSmallerAndLargerThanTheWindow) {
  for (AttentionDesc desc : layers(backend(), dtype())) {
    desc.window = gpu() ? 100 : 19;
    const int window = desc.window;
    PagedModel model(backend(), {desc}, {7 * window});
    for (const int chunk : {window / 2, window - 1, 1, 3 * window, 8, window + 1, 1}) model.run("chunk", {{0, chunk}});
  }
}

// The first is wide enough for a GPU to split, and the second far narrower than the context.
TEST_P(Ops, AttendA3WindowInALongContext) {
  for (AttentionDesc desc : layers(backend(), dtype())) {
    for (const int window : {gpu() ? 2001 : 201, 33}) {
      desc.window = window;
      run(backend(), "long", {desc}, {{gpu() ? 3100 : 310, 1}, {gpu() ? 2500 : 250, 4}, {gpu() ? 2222 : 222, 20}});
    }
  }
}

TEST_P(Ops, AttendSoftCap) {
  const std::vector<Shape> shapes = {{gpu() ? 100 : 20, gpu() ? 70 : 9}, {gpu() ? 2000 : 100, 1}, {0, 3}};
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run(backend(), "tight", {.layer = desc, .sharpness = 4, .soft_cap = 3}, shapes);
    run(backend(), "as Gemma 2", {.layer = desc, .sharpness = 30, .soft_cap = 50}, shapes);
  }
}

TEST_P(Ops, AttendSinks) {
  const std::vector<Shape> shapes = {{0, gpu() ? 140 : 18}, {0, 1}, {30, 1}, {9, 4}};
  for (AttentionDesc desc : layers(backend(), dtype())) {
    run(backend(), "short", {.layer = desc, .sinks = 1}, shapes);
    // A sink that counted once for each split would show, since it weighs about as much as all the keys.
    run(backend(), "split", {.layer = desc, .sinks = gpu() ? 9 : 6},
        {{gpu() ? 4000 : 200, 1}, {gpu() ? 2500 : 150, 3}});
    run(backend(), "far below", {.layer = desc, .sinks = -200}, shapes);
    desc.window = 7;
    run(backend(), "above the cap", {.layer = desc, .soft_cap = 1.5F, .sinks = 3}, shapes);
  }
}

// Values of mean 1 make the sums grow with the context, until tensor cores drop what is added to them.
TEST_P(UntypedOps, AttendF4LongSumsKeepFloat32) {
  constexpr double kAllowed = 0.005;
  constexpr int kLong = 128 * 1024;
  const AttentionDesc desc = {4, 1, 128, DType::bf16, DType::e4m3, 64, 0, true};
  const auto short_sums =
      backend().info().tier == KernelTier::sm90 ? cuda::make_backend({.short_sums = true}) : nullptr;
  AttentionData data;
  const auto attend_on = [&](Backend& device) {
    AttentionRig rig(device, true);
    rig.load(data);
    rig.place(device.select(desc));
    return data.judge(std::array{rig.run({}, false)}, std::array{kAllowed})[0];
  };
  // The matrix has the CPU's long contexts.
  for (const int length : gpu() ? std::vector{4096, kLong} : std::vector{4096}) {
    data.make({.layer = desc, .shapes = {{length - 128, 128}}, .stride = gpu() ? 1 : 32, .value_mean = 1});
    const Verdict verdict = attend_on(backend());
    if (!verdict.failure.empty()) report(fmt::format("{} tokens:{}", length, verdict.failure));
    std::string line = fmt::format("FP8 attention on {} at {} tokens: relative error {:.3f}%", backend().info().tier,
                                   length, 100 * verdict.error);
    if (short_sums) {
      const double error = attend_on(*short_sums).error;
      line += fmt::format(", and {:.3f}% with the sums left in the tensor cores", 100 * error);
      EXPECT_TRUE(std::isfinite(error) && (length < kLong || error > kAllowed)) << line;
    }
    say(line);
  }
}

TEST_P(Ops, AttendChoosesABlockSize) {
  for (AttentionDesc desc : layers(backend(), dtype())) {
    desc.block_tokens = 0;
    const AttentionChoice choice = backend().select(desc);
    EXPECT_EQ(std::ranges::count(kBlockSizes, choice.layer.block_tokens), 1);
    run(backend(), "chosen", {desc}, {{0, 19}, {140, 1}});

    desc.block_tokens = choice.layer.block_tokens;
    const AttentionChoice given = backend().select(desc);
    EXPECT_TRUE(choice.layer == desc && given.layer == desc);
    EXPECT_EQ(given.page_bytes, choice.page_bytes);
    EXPECT_EQ(given.kernel, choice.kernel);
  }
}

TEST_P(Ops, AttendA2OtherLayersWorkOrAreRefusedAtLoad) {
  AttentionDesc fp8_queries = layer(dtype(), true, 4, 2, 64, 16);
  fp8_queries.fp8_queries = true;
  const std::pair<AttentionDesc, std::string> cases[] = {{layer(dtype(), false, 4, 2, 32, 16), "32"},
                                                         {layer(dtype(), true, 4, 2, 72, 16), "72"},
                                                         {layer(dtype(), false, 4, 2, 112, 16), "112"},
                                                         {layer(dtype(), true, 4, 2, 192, 16), "192"},
                                                         {layer(dtype(), false, 2, 1, 512, 16), "512"},
                                                         {layer(dtype(), true, 4, 2, 64, 8), "8"},
                                                         {layer(dtype(), false, 4, 2, 64, 48), "48"},
                                                         {layer(dtype(), false, 4, 2, 64, 256), "256"},
                                                         {fp8_queries, "quer"}};
  for (const auto& [desc, cause] : cases) {
    try {
      backend().select(desc);
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
      continue;
    }
    run(backend(), "unusual", {.layer = desc, .rotate = true}, {{0, 19}, {60, 1}});
  }
}

TEST_P(Ops, AttendRefusesImpossibleLayers) {
  const DType other = dtype() == DType::f16 ? DType::bf16 : DType::f16;
  std::vector<AttentionDesc> cases = {layer(dtype(), false, 6, 4, 64, 16), layer(dtype(), false, 4, 0, 64, 16),
                                      layer(dtype(), false, 4, 2, 0, 16),  layer(dtype(), false, 4, 2, 64, -16),
                                      {4, 2, 64, dtype(), other, 16},      layer(DType::e4m3, true, 4, 2, 64, 16)};
  if (gpu()) cases.push_back(layer(DType::f32, false, 4, 2, 64, 16));
  for (const AttentionDesc& desc : cases) EXPECT_THROW(backend().select(desc), Error) << describe(desc, {});
}

}  // namespace
}  // namespace quire::test
