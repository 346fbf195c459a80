#include <algorithm>
#include <vector>

#include "base/error.h"
#include "selftest/fixture.h"
#include "selftest/paged_model.h"

namespace quire::test {
namespace {

struct Shape {
  int cached;
  int query;
};

AttentionDesc layer(DType dtype, bool fp8, int heads, int kv_heads, int head_size, int block_tokens) {
  return {heads, kv_heads, head_size, dtype, fp8 ? DType::e4m3 : dtype, block_tokens};
}

// Each head size with each cache type, and each block size once. A GPU has a kernel for each of the four, and the time
// for more heads.
std::vector<AttentionDesc> layers(DType dtype, bool gpu) {
  if (!gpu) return {layer(dtype, false, 2, 1, 64, 16), layer(dtype, true, 2, 1, 64, 32)};
  return {layer(dtype, false, 6, 2, 64, 16), layer(dtype, true, 8, 2, 128, 32), layer(dtype, false, 4, 1, 128, 128),
          layer(dtype, true, 3, 1, 64, 64)};
}

// One batch on top of cached context. Its sequences are in the reverse order of their rows.
void run(Backend& backend, const std::string& what, const PagedOptions& options, const std::vector<Shape>& shapes,
         int more_seqs = 0, int more_tokens = 0) {
  std::vector<int> capacities(shapes.size());
  std::vector<Work> context;
  std::vector<Work> work;
  int row = static_cast<int>(shapes.size());
  for (const auto [cached, query] : shapes) {
    capacities[--row] = cached + query;
    if (cached > 0) context.push_back({row, cached});
    work.push_back({row, query});
  }
  PagedModel model(backend, options, capacities);
  model.store(context);
  model.run(what, work, more_seqs, more_tokens);
}

std::vector<Shape> decodes(const std::vector<int>& lengths, int query = 1) {
  std::vector<Shape> shapes;
  shapes.reserve(lengths.size());
  for (const int length : lengths) shapes.push_back({length - 1, query});
  return shapes;
}

TEST_P(Ops, AttendPrefill) {
  std::vector<Shape> shapes = {{0, 1}, {0, 2}, {0, 15}, {0, 16}, {0, 17}, {0, 33}, {0, 65}};
  if (gpu()) shapes.insert(shapes.end(), {{0, 63}, {0, 64}, {0, 127}, {0, 128}, {0, 129}, {0, 257}});
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    run(backend(), "many", {desc}, shapes);
    run(backend(), "one", {desc}, {{0, gpu() ? 777 : 131}});
  }
}

TEST_P(Ops, AttendDecode) {
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    run(backend(), "first token", {desc}, decodes({1}));
    run(backend(), "edges", {desc}, decodes({1, 2, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 257}));
  }
}

TEST_P(Ops, AttendShortQueries) {
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    for (int query = 2; query <= 8; query += gpu() ? 1 : 3) {
      run(backend(), "short", {desc}, {{0, query}, {13, query}, {63, query}, {40, 1}, {gpu() ? 1021 : 125, query}});
    }
  }
}

TEST_P(Ops, AttendMixed) {
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    run(backend(), "mixed", {desc},
        {{200, 1}, {0, 70}, {5, 1}, {61, 3}, {100, 29}, {0, 1}, {gpu() ? 3000 : 300, 1}, {gpu() ? 2047 : 47, 18}});
  }
}

TEST_P(Ops, AttendLongRaggedDecode) {
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    run(backend(), "alone", {desc}, decodes({gpu() ? 8193 : 2049}));
    if (!gpu()) continue;
    run(backend(), "ragged", {desc}, decodes({3, 20000, 700, 1, 4096}));
    run(backend(), "drafts", {desc}, decodes({4094, 9}, 4));
  }
}

TEST_P(Ops, AttendHundredsOfSequences) {
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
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
  for (const bool fp8 : {false, true}) {
    const AttentionDesc desc = layer(dtype(), fp8, 16, 8, fp8 ? 128 : 64, 32);
    std::vector<Shape> shapes(gpu() ? 90 : 4);
    for (Shape& shape : shapes) shape = {random_.below(900), random_.below(2) == 0 ? 1 : 9 + random_.below(8)};
    run(backend(), "ragged", {desc}, shapes);
  }
}

// Scores far beyond what exp can take, unless the maximum is subtracted.
TEST_P(Ops, AttendLargeScores) {
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    run(backend(), "sharp", {.layer = desc, .sharpness = 40}, {{0, 20}, {gpu() ? 2000 : 200, 1}});
  }
}

TEST_P(Ops, AttendF1ChunksOnCachedContext) {
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    PagedModel model(backend(), {.layer = desc, .k_scale = 0.25F, .v_scale = 0.5F}, {180});
    for (const int chunk : {37, 27, 1, 70, 5, 1}) model.run("chunk", {{0, chunk}});
  }
}

TEST_P(Ops, AttendA2AnyHeadRatio) {
  int turn = 0;
  for (const int ratio : {1, 3, 4, 5, 6, 7, 16, 64}) {
    for (int variant = 0; variant < (gpu() ? 4 : 1); ++variant, ++turn) {
      const int kv_heads = ratio < 16 ? 3 : gpu() ? 2 : 1;
      const auto desc = layer(dtype(), turn % 2 == 1, ratio * kv_heads, kv_heads, 64 << (turn / 2 % 2), 16 << turn % 3);
      run(backend(), "decode", {desc}, decodes({70, 1, gpu() ? 600 : 17}));
      run(backend(), "mixed", {desc}, {{0, gpu() ? 45 : 7}, {33, 1}, {14, 3}});
    }
  }
}

TEST_P(Ops, AttendA1LastPagesOfALargePool) {
  for (const bool fp8 : {false, true}) {
    const AttentionDesc desc = layer(dtype(), fp8, 8, 8, 128, 16);
    // A GPU has room to pass 2^32 elements as well as bytes.
    const int64_t blocks = (int64_t{gpu() ? 2 : 1} << 32) / backend().select(desc).page_bytes;
    const PagedOptions options{.layer = desc, .first_block = static_cast<int>(std::max<int64_t>(blocks, 65536) + 7)};
    PagedModel model(backend(), options, {24, 6});
    model.run("prefill", {{0, 21}, {1, 3}});
    model.run("decode", {{1, 1}, {0, 1}});
  }
}

TEST_P(Ops, AttendA5PaddingChangesNothing) {
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    run(backend(), "3 in 4", {desc}, decodes({40, 300, 7}), 1, 1);
    run(backend(), "1 in 64", {desc}, decodes({90}), 63, 63);
    run(backend(), "mixed", {desc}, {{0, 19}, {30, 1}, {9, 5}}, 2, 39);
  }
}

TEST_P(Ops, AttendA6GraphFollowsTheBatch) {
  constexpr int kRows = 12;
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    for (const int query : {1, 5}) {
      const int growth = gpu() ? 5000 : 300;
      std::vector<int> capacities(kRows, 100);
      capacities[0] += growth;
      PagedModel model(backend(), {desc}, capacities);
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
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    PagedModel model(backend(), {desc}, {40, 40, 40});
    model.store({{0, 20}, {1, 9}, {2, 33}});
    model.run("decode", {{0, 1}, {1, 1, true}, {2, 1}});
    model.run("mixed", {{0, 11}, {1, 2}, {2, 1}});
  }
}

TEST_P(Ops, RopeStoreF7RoundsAndSaturates) {
  for (AttentionDesc desc : layers(dtype(), gpu())) {
    desc.cache_dtype = DType::e4m3;
    const std::vector<Shape> shapes = {{0, 21}, {50, 1}};
    run(backend(), "round", {.layer = desc, .on_grid = false, .k_scale = 0.125F, .v_scale = 32}, shapes);
    run(backend(), "saturate", {.layer = desc, .on_grid = false, .k_scale = 0x1p-8F, .v_scale = 0x1p-9F}, shapes);
  }
}

TEST_P(Ops, RopeStoreRotatesAndNormalizes) {
  const std::vector<Shape> shapes = {{0, 35}, {100, 1}, {17, 4}};
  for (const AttentionDesc& desc : layers(dtype(), gpu())) {
    run(backend(), "rotate", {.layer = desc, .rotate = true}, shapes);
    run(backend(), "norm", {.layer = desc, .norm = true}, shapes);
    run(backend(), "both", {.layer = desc, .rotate = true, .norm = true}, shapes);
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

TEST_P(Ops, AttendA2OtherSizesWorkOrAreRefusedAtLoad) {
  for (const AttentionDesc& desc :
       {layer(dtype(), false, 4, 2, 32, 16), layer(dtype(), true, 4, 2, 80, 16), layer(dtype(), false, 4, 2, 256, 16),
        layer(dtype(), true, 4, 2, 64, 8), layer(dtype(), false, 4, 2, 64, 48), layer(dtype(), false, 4, 2, 64, 256)}) {
    try {
      backend().select(desc);
    } catch (const Error& error) {
      EXPECT_STRNE(error.what(), "");
      continue;
    }
    EXPECT_FALSE(gpu()) << "accepted heads of " << desc.head_size << " in blocks of " << desc.block_tokens;
    if (!gpu()) run(backend(), "unusual", {.layer = desc, .rotate = true}, {{0, 19}, {60, 1}});
  }
  if (gpu()) {
    EXPECT_THROW(backend().select(layer(DType::f32, false, 4, 2, 64, 16)), Error);
  }
}

}  // namespace
}  // namespace quire::test
