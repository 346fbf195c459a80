// What the CPU back end promises beyond the op suite in tests/backend.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <tuple>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cpu/host_memory.h"
#include "fixture.h"

namespace quire::cpu {
namespace {

namespace fs = std::filesystem;

// One sequence, whose blocks are in reverse order.
struct Sequence {
  AttentionDesc layer;
  Tensor qkv;
  const float* frequencies = nullptr;
  const float* key_offsets = nullptr;
  bool mix = false;
  float soft_cap = 0;
  const float* sinks = nullptr;
  CacheLayer cache = {.k_scale = 0.3F, .v_scale = 0.7F, .q_scale = 0.11F};  // without pages
  int context = 0;  // so many tokens are stored first, and have no output
};

class Cpu : public CpuFixture {
 protected:
  static void expect_same_bits(const Tensor& a, const Tensor& b) {
    EXPECT_TRUE(std::ranges::all_of(floats(a), [](float value) { return std::isfinite(value); }));
    EXPECT_EQ(std::memcmp(a.data, b.data, a.bytes()), 0);
  }

  Tensor attend(Backend& backend, const Sequence& sequence, int block_tokens, int chunk) {
    AttentionDesc layer = sequence.layer;
    layer.block_tokens = block_tokens;
    const int total = static_cast<int>(sequence.qkv.rows);
    std::vector<int32_t> blocks(ceil_div(total, block_tokens));
    std::iota(blocks.rbegin(), blocks.rend(), 0);
    CacheLayer cache = sequence.cache;
    cache.pages = tensor(DType::e4m3, std::ssize(blocks), backend.select(layer).page_bytes).data;
    std::vector<int32_t> tokens(total);
    int32_t cached = 0;
    const RowTables tables = {tokens.data(), &cached, blocks.data(), nullptr, total, static_cast<int>(blocks.size()),
                              block_tokens};
    const Buffer workspace = backend.allocate(backend.attention_workspace(layer, 1, chunk));
    const int most = std::max(chunk, sequence.context);
    const Tensor queries = tensor(layer.query_dtype(), most, int64_t{layer.heads} * layer.head_size);
    const Tensor out = tensor(layer.dtype, total - sequence.context, queries.cols);
    std::vector<int32_t> ids(most);
    std::vector<int32_t> positions(most);
    std::vector<int64_t> slots(most);
    while (cached < total) {
      const int first = cached;
      const int count = first < sequence.context ? sequence.context : std::min(chunk, total - first);
      const int32_t row = 0;
      const int32_t starts[] = {0, count};
      int32_t length = 0;
      const Batch batch = {1, count, count, &row, starts, &length, ids.data(), positions.data(), slots.data()};
      const Tensor q = queries.slice(0, count);
      backend.gather_inputs({tables, batch});
      backend.rope_store({.layer = layer,
                          .batch = batch,
                          .qkv = sequence.qkv.slice(first, count),
                          .frequencies = sequence.frequencies,
                          .key_offsets = sequence.key_offsets,
                          .mix = sequence.mix,
                          .cache = cache,
                          .q = q});
      if (first < sequence.context) continue;
      // Entries that the window has left lead far from any memory.
      if (layer.window > 0)
        std::fill_n(blocks.begin(), std::max(0, first + 1 - layer.window) / block_tokens, INT32_MAX);
      backend.plan_attention({layer, batch, tables, workspace.data()});
      backend.attend({.layer = layer,
                      .batch = batch,
                      .tables = tables,
                      .q = q,
                      .scale = 0.2F,
                      .soft_cap = sequence.soft_cap,
                      .sinks = sequence.sinks,
                      .cache = cache,
                      .workspace = workspace.data(),
                      .out = {.values = out.slice(first - sequence.context, count)}});
    }
    return out;
  }
};

INSTANTIATE_TEST_SUITE_P(, Cpu, testing::ValuesIn(instruction_sets()), [](const auto& set) { return set.param; });

// The op suite's codes and inputs are random, so its integer sums stay far from their limits.
TEST_P(Cpu, TheLargestCodesTimesInputsOfOneSignDoNotOverflow) {
  constexpr int64_t kInputs = 256;
  constexpr int64_t kOutputs = 8;
  const Tensor codes = tensor(DType::i32, kOutputs, kInputs / 8);  // all 15, which stands for 7
  const Tensor scales = tensor(DType::f32, kOutputs, std::vector(kOutputs * 2, 1.0F));
  const WeightPart part = {.integers = {.bits = 4, .outputs = kOutputs, .codes = codes, .scales = scales}};
  for (const DType type : {DType::f16, DType::bf16}) {
    const LayerDesc layer = {kOutputs, kInputs, type, WeightFormat::int4, {}, false, {128}};
    const PackedWeight packed = alone_->pack(alone_->select(layer), {&part, 1});
    // Beside the first input, these put the highest, the middle and the lowest digit at its limit.
    for (const float rest : {1.9990234375F, -1.9990234375F, 0x1p-5F, 0x1p-11F}) {
      std::vector values(kInputs, rest);
      values[0] = values[128] = 1;
      const Tensor in = tensor(type, 1, values);
      const Tensor out = tensor(DType::f32, 1, kOutputs);
      alone_->linear({{.values = in}, &packed, out});
      values = floats(in);
      EXPECT_EQ(floats(out), std::vector(kOutputs, 7 * std::reduce(values.begin(), values.end()))) << rest;
    }
  }
}

TEST_P(Cpu, LinearIgnoresBatchAndThreads) {
  constexpr int64_t kRows = 1100;    // more than one pass
  constexpr int64_t kInputs = 1040;  // more than one block
  constexpr int64_t kOutputs = 68;
  constexpr int64_t kGroups = ceil_div(kInputs, kScaleGroup);
  using enum WeightFormat;
  for (const auto& [type, weights, kind] :
       std::vector<std::tuple<DType, WeightFormat, ActFormat::Kind>>{{DType::f32, wide, ActFormat::wide},
                                                                     {DType::bf16, wide, ActFormat::wide},
                                                                     {DType::f16, wide, ActFormat::wide},
                                                                     {DType::f32, fp8_channel, ActFormat::fp8_token},
                                                                     {DType::f32, fp8_block, ActFormat::fp8_group},
                                                                     {DType::f16, fp8_block, ActFormat::wide}}) {
    SCOPED_TRACE(fmt::format("{}, weights {}, input {}", type, static_cast<int>(weights), static_cast<int>(kind)));
    const LayerDesc layer = {kOutputs, kInputs, type, weights, {kind}};
    WeightPart part = {.values = random(weights == fp8_block ? DType::e4m3 : type, kOutputs, kInputs)};
    if (weights == fp8_block) part.scales = floats(random(DType::f32, 1, kGroups));
    const Tensor in = random(kind == ActFormat::wide ? type : DType::e4m3, kRows, kInputs);
    const Tensor scales = random(DType::f32, kRows, kind == ActFormat::fp8_group ? kGroups : 1);

    const auto multiply = [&](Backend& backend, int64_t batch, int64_t growth) {
      const PackedWeight weight = backend.pack(backend.select(layer), {&part, 1});
      const Tensor out = tensor(DType::f32, kRows, kOutputs);
      for (int64_t row = 0; row < kRows; row += batch, batch += growth) {
        const int64_t rows = std::min(batch, kRows - row);
        backend.linear(
            {.in = {.values = in.slice(row, rows), .scales = scales.slice(row, 1).as<float>(), .format = layer.input},
             .weight = &weight,
             .out = out.slice(row, rows)});
      }
      return out;
    };
    expect_same_bits(multiply(*threaded_, kRows, 0), multiply(*alone_, 1, 1));
  }
}

TEST_P(Cpu, AttentionIgnoresChunksBlocksAndThreads) {
  constexpr int kHeadSize = 80;
  constexpr int kTokens = 200;
  for (const AttentionDesc& layer : {AttentionDesc{14, 2, kHeadSize, DType::f32, DType::f32},
                                     AttentionDesc{14, 2, kHeadSize, DType::f32, DType::e4m3},
                                     AttentionDesc{1, 1, kHeadSize, DType::f32, DType::f32, 0, 3},
                                     AttentionDesc{3, 1, kHeadSize, DType::f32, DType::e5m2, 0, 71, true}}) {
    SCOPED_TRACE(fmt::format("{} cache, window {}", layer.cache_dtype, layer.window));
    constexpr int kContext = 400;  // the tokens pass the end of a run of keys
    Sequence sequence = {
        .layer = layer,
        .qkv = random(DType::f32, kContext + kTokens, int64_t{layer.heads + 2 * layer.kv_heads} * kHeadSize),
        .frequencies = random(DType::f32, 1, kHeadSize / 2).as<float>(),
        .context = layer.heads == 1 ? 0 : kContext};
    if (layer.fp8_queries) {
      sequence.soft_cap = 3;
      sequence.sinks = random(DType::f32, 1, layer.heads).as<float>();
    }
    const Tensor whole = attend(*threaded_, sequence, 16, kContext + kTokens);
    expect_same_bits(whole, attend(*alone_, sequence, 128, 1));
    expect_same_bits(whole, attend(*alone_, sequence, 32, 37));
  }
}

TEST_P(Cpu, KeyOffsetsAndMixingLeaveAttentionAsItWas) {
  for (int size = 16; size <= 256; size += 16) {
    Sequence sequence = {.layer = {4, 2, size, DType::f32, DType::f32},
                         .qkv = random(DType::f32, 9, int64_t{8} * size),
                         .frequencies = random(DType::f32, 1, size / 2).as<float>()};
    const std::vector<float> plain = floats(attend(*alone_, sequence, 16, 9));
    sequence.key_offsets = random(DType::f32, 2, size).as<float>();
    sequence.mix = true;
    const std::vector<float> mixed = floats(attend(*alone_, sequence, 16, 9));
    for (size_t i = 0; i < plain.size(); ++i) ASSERT_NEAR(mixed[i], plain[i], 2e-5) << "heads of " << size;
  }
}

// The first token weighs so much that a float32 sum with it would drop each of the others, which together hold 0.7%.
TEST_P(Cpu, LongContextKeepsSmallTerms) {
  constexpr int kTokens = 128 * 1024;
  constexpr int64_t kSize = 16;
  constexpr float kFirstKey = 84;
  std::vector<float> qkv(kSize * 3 * kTokens);
  for (int64_t token = 0; token < kTokens; ++token) {
    qkv[token * 3 * kSize] = qkv[(token * 3 + 2) * kSize] = 1;
    qkv[(token * 3 + 2) * kSize + 1] = token > 0 ? 1 : 0;
  }
  qkv[kSize] = kFirstKey;
  const std::vector<float> frequencies(kSize / 2);
  const Sequence sequence = {.layer = {1, 1, kSize, DType::f32, DType::f32},
                             .qkv = tensor(DType::f32, kTokens, qkv),
                             .frequencies = frequencies.data(),
                             .context = kTokens - 1};
  const std::vector<float> out = floats(attend(*alone_, sequence, 64, 1));
  const double rest = (kTokens - 1) * std::exp(-0.2 * kFirstKey);
  EXPECT_NEAR(out[0], 1, 1e-4);
  EXPECT_NEAR(out[1] * (1 + rest) / rest, 1, 1e-4);
}

// With a window of one, a token's output is its own value as the cache holds it.
TEST_P(Cpu, CacheRoundsEveryValueAsThePortableCodeDoes) {
  constexpr int kTokens = 1024;
  constexpr int64_t kSize = 64;
  const std::vector<float> frequencies(kSize / 2);
  const Tensor qkv = tensor(DType::f16, kTokens, std::vector<float>(kSize * 3 * kTokens));
  for (int token = 0; token < kTokens; ++token) {
    auto* values = qkv.slice(token, 1).as<uint16_t>() + 2 * kSize;
    std::iota(values, values + kSize, token * kSize);
  }
  for (const DType type : {DType::e4m3, DType::e5m2}) {
    const Sequence sequence = {
        .layer = {1, 1, kSize, DType::f16, type, 0, 1}, .qkv = qkv, .frequencies = frequencies.data(), .cache = {}};
    const std::vector<float> got = floats(attend(*alone_, sequence, 16, kTokens));
    const std::vector<float> rounded = floats(tensor(type, kTokens, floats(qkv)));
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      const float want = rounded[(i / kSize * 3 + 2) * kSize + i % kSize];
      ASSERT_TRUE(std::isnan(want) ? std::isnan(got[i]) : got[i] == want) << format_as(type) << " " << i;
    }
  }
}

// A row of weights for each code, each picked out by a one in the input.
TEST_P(Cpu, LinearReadsEveryE4m3Code) {
  constexpr int64_t kInputs = 16;
  const WeightPart part = {.values = tensor(DType::e4m3, 256, std::vector<float>(256 * kInputs)), .scales = {0.5F}};
  for (int code = 0; code < 256; ++code) part.values.as<uint8_t>()[code * kInputs + code % kInputs] = code;
  const LayerDesc layer = {256, kInputs, DType::f32, WeightFormat::fp8_tensor, {ActFormat::fp8_static, 2}};
  const PackedWeight weight = alone_->pack(alone_->select(layer), {&part, 1});
  const Tensor out = tensor(DType::f32, 1, 256);
  alone_->linear(
      {{.values = tensor(DType::e4m3, 1, std::vector<float>(kInputs, 1)), .format = layer.input}, &weight, out});
  for (int code = 0; code < 256; ++code) {
    const float got = out.as<float>()[code];
    EXPECT_TRUE(code % 128 == 127 ? std::isnan(got) : got == e4m3_to_float(code)) << code << " gave " << got;
  }
}

// Infinities, NaNs, subnormals and ties among them.
TEST_P(Cpu, ResidualRoundsEveryValueAsThePortableCodeDoes) {
  constexpr int kValues = 1 << 16;
  for (const DType type : {DType::f16, DType::bf16}) {
    const Tensor residual = tensor(type, 1, kValues);
    std::iota(residual.as<uint16_t>(), residual.as<uint16_t>() + kValues, 0);
    std::vector<float> sums = floats(residual);
    std::vector<float> deltas(kValues);
    std::ranges::transform(sums, deltas.begin(), [](float value) { return value / 2; });
    const Tensor delta = tensor(type, 1, deltas);
    std::ranges::transform(sums, floats(delta), sums.begin(), std::plus());
    alone_->add_norm({delta, residual, deltas.data(), 1, {.values = tensor(type, 1, kValues)}});

    const std::vector<float> want = floats(tensor(type, 1, sums));
    const std::vector<float> got = floats(residual);
    for (int i = 0; i < kValues; ++i) {
      ASSERT_TRUE(std::isnan(want[i]) ? std::isnan(got[i]) : got[i] == want[i]) << format_as(type) << " " << i;
    }
  }
}

TEST_P(Cpu, PackF7RefusesScalesThatAreNotFinite) {
  const Choice choice = alone_->select({1, 16, DType::f32, WeightFormat::fp8_channel, {ActFormat::fp8_token}});
  for (const WeightPart& part : {WeightPart{.values = random(DType::e4m3, 1, 16), .scales = {NAN}},
                                 WeightPart{.values = tensor(DType::f32, 1, std::vector<float>(16, INFINITY))}}) {
    EXPECT_THROW(alone_->pack(choice, {&part, 1}), Error);
  }
}

TEST_P(Cpu, AnOpIsOneLaunchWhateverItCalls) {
  const WeightPart part = {.values = random(DType::f32, 32, 16)};
  const PackedWeight weight =
      alone_->pack(alone_->select({.outputs = 32, .inputs = 16, .dtype = DType::f32, .gated = true}), {&part, 1});
  const Tensor in = random(DType::f32, 1, 16);
  const Activation out = {tensor(DType::e4m3, 1, 16), nullptr, tensor(DType::f32, 1, 16), {ActFormat::fp8_static}};
  const auto gated = [&] { alone_->gated_linear({{.values = in}, &weight, tensor(DType::f32, 1, 32), out}); };
  EXPECT_EQ(alone_->count_launches([] {}), 0);
  EXPECT_EQ(alone_->count_launches(gated), 1);
  EXPECT_EQ(alone_->count_launches([&] {
    gated();
    alone_->quantize({in, out});
  }),
            2);
}

TEST(CpuSelect, ChoosesABlockSizeAndRefusesWhatItCannotRun) {
  const auto backend = make_backend({.threads = 1});
  const AttentionChoice choice = backend->select(AttentionDesc{4, 2, 80, DType::f16, DType::e5m2});
  EXPECT_EQ(choice.layer.block_tokens, 64);
  EXPECT_EQ(choice.page_bytes, 2 * 2 * 64 * 80);
  EXPECT_THROW(backend->select(AttentionDesc{4, 2, 80, DType::f16, DType::bf16}), Error);
  EXPECT_THROW(backend->select(AttentionDesc{4, 2, 72}), Error);
  EXPECT_THROW(backend->select(AttentionDesc{.heads = 4, .kv_heads = 2, .head_size = 64, .window = -1}), Error);
  EXPECT_THROW(backend->select(LayerDesc{64, 64, DType::f32, WeightFormat::wide, {ActFormat::fp8_token}}), Error);
  EXPECT_THROW(backend->select(LayerDesc{64, 64, DType::f32, WeightFormat::fp8_tensor, {ActFormat::fp8_static, 0}}),
               Error);
}

TEST(CpuOptions, BadOnesAreRefused) {
  EXPECT_THROW(make_backend({.instruction_set = "mmx"}), Error);
  EXPECT_THROW(make_backend({.threads = -1}), Error);
}

TEST(CpuMemory, LargeBuffersStartWithNoPages) {
  const auto backend = make_backend({.threads = 1});
  const Buffer buffer = backend->allocate(backend->memory().total / 2);
  std::vector<unsigned char> resident(ceil_div(buffer.bytes(), sysconf(_SC_PAGESIZE)));
  ASSERT_EQ(mincore(buffer.data(), buffer.bytes(), resident.data()), 0);
  EXPECT_TRUE(std::ranges::none_of(resident, [](unsigned char page) { return page & 1; }));
  EXPECT_LE(backend->memory().free, backend->memory().total - buffer.bytes());
}

TEST(CpuMemory, CgroupsLimitIt) {
  const fs::path root = fs::path(testing::TempDir()) / fmt::format("quire-cgroups-{}", getpid());
  const auto write = [&](const fs::path& file, const char* text) {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  };
  const auto total_and_free = [&] {
    const MemoryUse use = system_memory(root);
    return std::vector{use.total, use.free};
  };
  using Bytes = std::vector<int64_t>;

  write("proc/meminfo", "MemTotal:  100 kB\nMemFree:  10 kB\nMemAvailable:  50 kB\n");
  write("proc/self/cgroup", "0::/pod/server\n");
  write("sys/fs/cgroup/pod/server/memory.max", "max\n");
  EXPECT_EQ(total_and_free(), (Bytes{102400, 51200}));

  write("sys/fs/cgroup/pod/memory.max", "9000\n");
  write("sys/fs/cgroup/pod/memory.current", "5000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 4700\ninactive_file 200\nactive_file 100\n");
  EXPECT_EQ(total_and_free(), (Bytes{9000, 4300}));

  // Version 1, in a container that sees its own group at the top.
  write("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  EXPECT_EQ(total_and_free(), (Bytes{7000, 4500}));
  fs::remove_all(root);
}

}  // namespace
}  // namespace quire::cpu
