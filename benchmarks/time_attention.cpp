// Times paged attention and `rope_store` for 32/8 heads of 128, on shuffled pages. attention.py adds cuDNN's figures.
#include "paged_batch.h"
#include "read_bandwidth.h"

namespace quire {
namespace {

constexpr int kProjected = 6144;
constexpr int kLongest = 16384;

struct Format {
  const char* name;
  DType cache;
  bool fp8_queries = false;
};

void time_shape(Bench& bench, const Format& format, const BatchShape& shape, double bandwidth) {
  Backend& backend = bench.backend();
  const auto [seqs, query, length, ragged, shared] = shape;
  const int tokens = seqs * query;
  const AttentionDesc layer{.heads = 32,
                            .kv_heads = 8,
                            .head_size = 128,
                            .cache_dtype = format.cache,
                            .block_tokens = PagedBatch::kBlockTokens,
                            .fp8_queries = format.fp8_queries};
  const PagedBatch paged(bench, layer, shape);
  const double plan =
      bench.time([&](int) { backend.plan_attention({layer, paged.batch, paged.tables, paged.workspace}); });

  const bool fp8 = is_fp8(format.cache);
  const Buffer qkv = bench.random_buffer(DType::bf16, int64_t{tokens} * kProjected);
  const Buffer queries = bench.random_buffer(layer.query_dtype(), int64_t{tokens} * kHidden);
  const Buffer floats = bench.random_buffer(DType::f32, int64_t{layer.kv_heads} * layer.head_size);
  const Buffer out = backend.allocate(int64_t{tokens} * kHidden * 2);
  const Tensor q = queries.view(layer.query_dtype(), tokens, kHidden);
  const double attend = bench.time([&](int repeat) {
    backend.attend({.layer = layer,
                    .batch = paged.batch,
                    .tables = paged.tables,
                    .q = q,
                    .scale = 0.088F,
                    .cache = paged.cache(repeat),
                    .workspace = paged.workspace,
                    .out = {.values = out.view(fp8 ? DType::e4m3 : DType::bf16, tokens, kHidden),
                            .format = fp8 ? kStatic : ActFormat{}}});
  });
  const double rope = bench.time([&](int repeat) {
    backend.rope_store({.layer = layer,
                        .batch = paged.batch,
                        .qkv = qkv.view(DType::bf16, tokens, kProjected),
                        .frequencies = floats.as<float>(),
                        .key_offsets = fp8 ? floats.as<float>() : nullptr,
                        .mix = fp8,
                        .cache = paged.cache(repeat),
                        .q = q});
  });
  const double operations = 4.0 * kHidden * tokens * (length - (query - 1) / 2.0);
  const double rate = 1.0 * seqs * length * static_cast<double>(paged.page_bytes) / layer.block_tokens / attend / 1e6;
  fmt::println(
      "{:9} {:3} x {:5} of {:5}{:7}: plan {:4.1f}, rope_store {:5.1f}, attend {:7.1f}, {:4.0f} TFLOP/s, {:.2f} TB/s "
      "({:.1f}%)",
      format.name, seqs, query, length,
      ragged       ? " ragged"
      : shared > 0 ? " shared"
                   : "",
      plan, rope, attend, operations / attend / 1e6, rate, 100 * rate / bandwidth);
}

void run(Bench& bench, std::span<char*> arguments) {
  const auto has = [&](std::string_view word) { return std::ranges::count(arguments, word) > 0; };
  const double bandwidth = read_bandwidth();
  fmt::println("read bandwidth {:.2f} TB/s", bandwidth);
  std::vector<BatchShape> shapes;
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
    for (const BatchShape& shape : shapes) {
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
