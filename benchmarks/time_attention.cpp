// Times paged attention and `rope_store` for 32/8 heads of 128, on shuffled pages. attention.py adds cuDNN's figures.
#include <numeric>

#include "bench.h"
#include "read_bandwidth.h"

namespace quire {
namespace {

constexpr int kBlockTokens = 64;
constexpr int kProjected = 6144;
constexpr int kLongest = 16384;

struct Format {
  const char* name;
  DType cache;
  bool fp8_queries = false;
};

// `seqs` sequences of `length` tokens, of which the last `query` are this step's. Ragged ones are spread evenly from
// nothing to twice that. All have the same blocks for their first `shared` tokens.
struct Shape {
  int seqs;
  int query;
  int length;
  bool ragged = false;
  int shared = 0;
};

void time_shape(Bench& bench, const Format& format, const Shape& shape, double bandwidth) {
  Backend& backend = bench.backend();
  const int seqs = shape.seqs;
  const int query = shape.query;
  const int length = shape.length;
  const bool ragged = shape.ragged;
  const int longest = ragged ? 2 * length : length;
  const auto length_of = [&](int seq) { return ragged ? length * (2 * (seq * 37 % seqs) + 1) / seqs : length; };
  const AttentionDesc layer{.heads = 32,
                            .kv_heads = 8,
                            .head_size = 128,
                            .cache_dtype = format.cache,
                            .block_tokens = kBlockTokens,
                            .fp8_queries = format.fp8_queries};
  const int64_t page_bytes = backend.select(layer).page_bytes;
  const int max_blocks = ceil_div(longest, kBlockTokens);
  const int tokens = seqs * query;
  std::vector<int32_t> blocks(int64_t{seqs} * max_blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::shuffle(blocks, std::mt19937());
  for (int64_t seq = 1; seq < seqs; ++seq)
    std::copy_n(blocks.begin(), shape.shared / kBlockTokens, &blocks[seq * max_blocks]);
  const int64_t layer_bytes = std::ssize(blocks) * page_bytes;
  const int64_t used_bytes = layer_bytes - int64_t{seqs - 1} * (shape.shared / kBlockTokens) * page_bytes;
  const int64_t layers = std::clamp<int64_t>((int64_t{256} << 20) / used_bytes, 1, Bench::kRepeats);
  const Buffer pages = bench.random_buffer(format.cache, layers * layer_bytes / size_of(format.cache));

  std::vector<Buffer> held;
  const auto table = [&](int64_t count, auto entry) {
    std::vector<int32_t> values(count);
    for (int i = 0; i < count; ++i) values[i] = entry(i);
    backend.upload(held.emplace_back(backend.allocate(4 * count)).data(), values.data(), 4 * count);
    return held.back().as<int32_t>();
  };
  const auto zero = [](int) { return 0; };
  std::vector<RowRules> rules(seqs);
  for (RowRules& rule : rules) rule.prompt_length = query > 8 ? length : 0;
  const int64_t rule_bytes = std::ssize(rules) * sizeof(RowRules);
  const Buffer device_rules = backend.allocate(rule_bytes);
  backend.upload(device_rules.data(), rules.data(), rule_bytes);
  const RowTables tables{.tokens = table(int64_t{seqs} * longest, zero),
                         .lengths = table(seqs, [&](int i) { return length_of(i) - query; }),
                         .blocks = table(std::ssize(blocks), [&](int i) { return blocks[i]; }),
                         .max_len = longest,
                         .max_blocks = max_blocks,
                         .block_tokens = kBlockTokens,
                         .rules = device_rules.as<RowRules>()};
  const Batch batch{.seqs = seqs,
                    .tokens = tokens,
                    .max_query = query,
                    .rows = table(seqs, [](int i) { return i; }),
                    .starts = table(seqs + 1, [&](int i) { return i * query; }),
                    .lengths = table(seqs, zero),
                    .ids = table(tokens, zero),
                    .positions = table(tokens, zero),
                    .slots = reinterpret_cast<int64_t*>(table(int64_t{2} * tokens, zero))};
  void* workspace = table(backend.attention_workspace(layer, seqs, tokens) / 4, zero);
  backend.gather_inputs({.tables = tables, .batch = batch});
  const double plan = bench.time([&](int) { backend.plan_attention({layer, batch, tables, workspace}); });

  const bool fp8 = is_fp8(format.cache);
  const Buffer qkv = bench.random_buffer(DType::bf16, int64_t{tokens} * kProjected);
  const Buffer queries = bench.random_buffer(layer.query_dtype(), int64_t{tokens} * kHidden);
  const Buffer floats = bench.random_buffer(DType::f32, int64_t{layer.kv_heads} * layer.head_size);
  const Buffer out = backend.allocate(int64_t{tokens} * kHidden * 2);
  const Tensor q = queries.view(layer.query_dtype(), tokens, kHidden);
  const auto cache = [&](int repeat) { return CacheLayer{pages.as<std::byte>() + repeat % layers * layer_bytes}; };
  const double attend = bench.time([&](int repeat) {
    backend.attend({.layer = layer,
                    .batch = batch,
                    .tables = tables,
                    .q = q,
                    .scale = 0.088F,
                    .cache = cache(repeat),
                    .workspace = workspace,
                    .out = {.values = out.view(fp8 ? DType::e4m3 : DType::bf16, tokens, kHidden),
                            .format = fp8 ? kStatic : ActFormat{}}});
  });
  const double rope = bench.time([&](int repeat) {
    backend.rope_store({.layer = layer,
                        .batch = batch,
                        .qkv = qkv.view(DType::bf16, tokens, kProjected),
                        .frequencies = floats.as<float>(),
                        .key_offsets = fp8 ? floats.as<float>() : nullptr,
                        .mix = fp8,
                        .cache = cache(repeat),
                        .q = q});
  });
  const double operations = 4.0 * kHidden * tokens * (length - (query - 1) / 2.0);
  const double rate = 1.0 * seqs * length * static_cast<double>(page_bytes) / kBlockTokens / attend / 1e6;
  fmt::println(
      "{:9} {:3} x {:5} of {:5}{:7}: plan {:4.1f}, rope_store {:5.1f}, attend {:7.1f}, {:4.0f} TFLOP/s, {:.2f} TB/s "
      "({:.1f}%)",
      format.name, seqs, query, length,
      ragged             ? " ragged"
      : shape.shared > 0 ? " shared"
                         : "",
      plan, rope, attend, operations / attend / 1e6, rate, 100 * rate / bandwidth);
}

void run(Bench& bench, std::span<char*> arguments) {
  const auto has = [&](std::string_view word) { return std::ranges::count(arguments, word) > 0; };
  const double bandwidth = read_bandwidth();
  fmt::println("read bandwidth {:.2f} TB/s", bandwidth);
  std::vector<Shape> shapes;
  if (!has("prefill")) {
    shapes = {{1, 1, 256},
              {1, 1, 16000},
              {8, 1, 640},
              {64, 1, 1128},
              {512, 1, 192},
              {64, 1, 4096},
              {64, 1, 4096, true},
              {64, 4, 4096},
              {64, 8, 4096},
              {16, 1, 16000},
              {128, 1, 4352, false, 4096},
              {32, 1, 1280, false, 1024},
              {8, 1, 8448, false, 8192}};
  }
  if (!has("decode")) shapes.insert(shapes.end(), {{8, 1000, 1000}, {1, 4096, 4096}, {1, kLongest, kLongest}});
  for (const Format& format : {Format{"bf16", DType::bf16}, {"fp8-cache", DType::e4m3}, {"fp8", DType::e4m3, true}}) {
    for (const Shape& shape : shapes) {
      if (!format.fp8_queries || shape.query > 8 || shape.length == 4096) time_shape(bench, format, shape, bandwidth);
    }
  }
}

}  // namespace
}  // namespace quire

// The argument `decode` or `prefill` leaves out the other.
int main(int argc, char** argv) {
  return quire::run_bench(argc, argv, [&](quire::Bench& bench) { quire::run(bench, std::span(argv, argc)); });
}
