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
#include <random>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cpu/host_memory.h"

namespace quire::cpu {
namespace {

namespace fs = std::filesystem;

class Cpu : public testing::TestWithParam<std::string> {
 protected:
  Tensor tensor(DType type, int64_t rows, int64_t cols) {
    const Buffer& buffer = buffers_.emplace_back(alone_->allocate(rows * cols * size_of(type)));
    alone_->fill(buffer.data(), 0xff, buffer.bytes());
    return buffer.view(type, rows, cols);
  }

  Tensor tensor(DType type, int64_t rows, const std::vector<float>& values) {
    const Tensor result = tensor(type, rows, std::ssize(values) / rows);
    from_floats(values, type, result.data);
    return result;
  }

  Tensor random(DType type, int64_t rows, int64_t cols) {
    std::vector<float> values(rows * cols);
    for (float& value : values) value = static_cast<float>(bits_()) * 0x1p-29F - 2;
    return tensor(type, rows, values);
  }

  static std::vector<float> floats(const Tensor& tensor) {
    std::vector<float> values(tensor.count());
    to_floats(tensor.data, tensor.dtype, values);
    return values;
  }

  static void expect_same_bits(const Tensor& a, const Tensor& b) {
    EXPECT_TRUE(std::ranges::all_of(floats(a), [](float value) { return std::isfinite(value); }));
    EXPECT_EQ(std::memcmp(a.data, b.data, a.bytes()), 0);
  }

  std::unique_ptr<Backend> alone_ = make_backend({1, GetParam()});
  std::unique_ptr<Backend> threaded_ = make_backend({3, GetParam()});
  std::vector<Buffer> buffers_;
  std::minstd_rand bits_;
};

INSTANTIATE_TEST_SUITE_P(, Cpu, testing::ValuesIn(instruction_sets()), [](const auto& set) { return set.param; });

TEST_P(Cpu, LinearIgnoresBatchAndThreads) {
  constexpr int64_t kRows = 1100;    // more than one pass
  constexpr int64_t kInputs = 1040;  // more than one block
  constexpr int64_t kOutputs = 68;
  for (const DType type : {DType::f32, DType::bf16, DType::f16, DType::e4m3}) {
    SCOPED_TRACE(format_as(type));
    const bool fp8 = type == DType::e4m3;
    const LayerDesc layer = {.outputs = kOutputs,
                             .inputs = kInputs,
                             .dtype = fp8 ? DType::f32 : type,
                             .weights = fp8 ? WeightFormat::fp8_channel : WeightFormat::wide,
                             .input = {fp8 ? ActFormat::fp8_token : ActFormat::wide}};
    const WeightPart part = {.values = random(layer.dtype, kOutputs, kInputs)};
    const Tensor in = random(type, kRows, kInputs);
    auto* scales = random(DType::f32, 1, kRows).as<float>();

    const auto multiply = [&](Backend& backend, int64_t batch, int64_t growth) {
      const PackedWeight weight = backend.pack(backend.select(layer), {&part, 1});
      const Tensor out = tensor(DType::f32, kRows, kOutputs);
      for (int64_t row = 0; row < kRows; row += batch, batch += growth) {
        const int64_t rows = std::min(batch, kRows - row);
        backend.linear({.in = {.values = in.slice(row, rows), .scales = scales + row, .format = layer.input},
                        .weight = &weight,
                        .out = out.slice(row, rows)});
      }
      return out;
    };
    expect_same_bits(multiply(*threaded_, kRows, 0), multiply(*alone_, 1, 1));
  }
}

TEST_P(Cpu, AttentionIgnoresChunksBlocksAndThreads) {
  constexpr int kTokens = 200;
  constexpr int kHeads = 14;
  constexpr int kKvHeads = 2;
  constexpr int64_t kHeadSize = 80;
  const Tensor qkv = random(DType::f32, kTokens, (kHeads + 2 * kKvHeads) * kHeadSize);
  const Tensor frequencies = random(DType::f32, 1, kHeadSize / 2);

  const auto attend = [&](Backend& backend, DType cache_type, int block_tokens, int chunk) {
    const AttentionDesc layer = {kHeads, kKvHeads, kHeadSize, DType::f32, cache_type, block_tokens};
    std::vector<int32_t> blocks(ceil_div(kTokens, block_tokens));
    std::iota(blocks.rbegin(), blocks.rend(), 0);
    const CacheLayer cache = {tensor(DType::e4m3, std::ssize(blocks), backend.select(layer).page_bytes).data, 0.3F,
                              0.7F};
    std::vector<int32_t> tokens(kTokens);
    int32_t cached = 0;
    const RowTables tables = {tokens.data(), &cached, blocks.data(), nullptr, kTokens, static_cast<int>(blocks.size()),
                              block_tokens};
    const Buffer workspace = backend.allocate(backend.attention_workspace(layer, 1, chunk));
    const Tensor queries = tensor(DType::f32, chunk, kHeads * kHeadSize);
    const Tensor out = tensor(DType::f32, kTokens, queries.cols);
    std::vector<int32_t> ids(chunk);
    std::vector<int32_t> positions(chunk);
    std::vector<int64_t> slots(chunk);
    for (int first = 0; first < kTokens; first += chunk) {
      const int count = std::min(chunk, kTokens - first);
      const int32_t row = 0;
      const int32_t starts[] = {0, count};
      int32_t length = 0;
      const Batch batch = {1, count, count, &row, starts, &length, ids.data(), positions.data(), slots.data()};
      const Tensor q = queries.slice(0, count);
      backend.gather_inputs({tables, batch});
      backend.rope_store({.layer = layer,
                          .batch = batch,
                          .qkv = qkv.slice(first, count),
                          .frequencies = frequencies.as<float>(),
                          .cache = cache,
                          .q = q});
      backend.plan_attention({layer, batch, workspace.data()});
      backend.attend({layer, batch, tables, q, 0.2F, cache, workspace.data(), {.values = out.slice(first, count)}});
    }
    return out;
  };
  for (const DType cache_type : {DType::f32, DType::e4m3}) {
    const Tensor whole = attend(*threaded_, cache_type, 16, kTokens);
    expect_same_bits(whole, attend(*alone_, cache_type, 128, 1));
    expect_same_bits(whole, attend(*alone_, cache_type, 32, 37));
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
