// Times each GPU op of a Llama-3.1-8B layer with FP8 weights, on random data, replayed in a graph.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <numeric>
#include <random>
#include <vector>

#include "cuda/cuda_backend.h"

namespace quire {
namespace {

constexpr int kHidden = 4096;
constexpr int kMlp = 14336;
constexpr int kVocabulary = 128256;
constexpr int kMaxTokens = 8192;
constexpr int kBlockTokens = 64;
constexpr std::array kTokenCounts{1, 8, 64, 256, 512, 1064, 2048, 8192};
constexpr ActFormat kStatic{ActFormat::fp8_static, 0.02F};
constexpr ActFormat kByToken{ActFormat::fp8_token};

class Bench {
 public:
  Bench() {
    fmt::println("{}; microseconds", backend_->info().name);
    wide_ = random_buffer(DType::bf16, int64_t{kMaxTokens} * 2 * kMlp);
    fp8_ = random_buffer(DType::e4m3, int64_t{kMaxTokens} * kMlp);
    floats_ = random_buffer(DType::f32, int64_t{256} * kVocabulary);
    out_ = backend_->allocate(wide_.bytes());
    scales_ = backend_->allocate(kMaxTokens * sizeof(float));
  }

  // A fused layer whose parts have different scales needs cuBLASLt's scale vectors.
  void linear(const char* name, int outputs, int inputs, int parts) {
    std::vector<std::byte> host = random_bytes(DType::e4m3, int64_t{outputs} * inputs);
    std::vector<WeightPart> shard;
    for (int part = 0; part < parts; ++part) {
      const Tensor all{host.data(), DType::e4m3, outputs, inputs};
      shard.push_back({.values = all.slice(part * outputs / parts, outputs / parts), .scales = {0.01F * (1 + part)}});
    }
    const Choice choice = backend_->select(
        LayerDesc{.outputs = outputs, .inputs = inputs, .weights = WeightFormat::fp8_tensor, .input = kStatic});
    std::array<PackedWeight, 8> copies;  // more than L2 holds
    for (PackedWeight& copy : copies) copy = backend_->pack(choice, shard);
    by_tokens(fmt::format("{}, {} scale(s)", name, parts), [&](int tokens, int repeat) {
      backend_->linear({.in = {.values = fp8_.view(DType::e4m3, tokens, inputs), .format = kStatic},
                        .weight = &copies.at(repeat % copies.size()),
                        .out = out_.view(DType::bf16, tokens, outputs)});
    });
  }

  void activations(const char* name, ActFormat format) {
    const auto out = [&](int tokens, int width) {
      return Activation{
          .values = out_.view(DType::e4m3, tokens, width), .scales = scales_.as<float>(), .format = format};
    };
    by_tokens(fmt::format("add_norm, {}", name), [&](int tokens, int) {
      const Tensor rows = wide_.view(DType::bf16, kMaxTokens, kHidden);
      backend_->add_norm({.delta = rows.slice(0, tokens),
                          .residual = rows.slice(kMaxTokens, tokens),
                          .weight = floats_.as<float>(),
                          .eps = 1e-5F,
                          .out = out(tokens, kHidden)});
    });
    by_tokens(fmt::format("silu_mul, {}", name), [&](int tokens, int) {
      backend_->silu_mul({.in = wide_.view(DType::bf16, tokens, int64_t{2} * kMlp), .out = out(tokens, kMlp)});
    });
  }

  // `seqs` sequences of `length` tokens, of which the last `query` are this step's. Ragged ones are spread evenly from
  // nothing to twice that.
  void attention(DType cache_dtype, int seqs, int query, int length, bool ragged = false) {
    const int longest = ragged ? 2 * length : length;
    const auto length_of = [&](int seq) { return ragged ? length * (2 * (seq * 37 % seqs) + 1) / seqs : length; };
    const AttentionDesc layer{
        .heads = 32, .kv_heads = 8, .head_size = 128, .cache_dtype = cache_dtype, .block_tokens = kBlockTokens};
    const int64_t page_bytes = backend_->select(layer).page_bytes;
    const int max_blocks = ceil_div(longest, kBlockTokens);
    const int tokens = seqs * query;
    std::vector<int32_t> blocks(int64_t{seqs} * max_blocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, random_);
    const int64_t layer_bytes = std::ssize(blocks) * page_bytes;
    const int64_t layers = std::clamp<int64_t>((int64_t{256} << 20) / layer_bytes, 1, kRepeats);
    const Buffer pages = random_buffer(cache_dtype, layers * layer_bytes / size_of(cache_dtype));

    std::vector<Buffer> held;
    const auto table = [&](int64_t count, auto entry) {
      std::vector<int32_t> values(count);
      for (int i = 0; i < count; ++i) values[i] = entry(i);
      backend_->upload(held.emplace_back(backend_->allocate(4 * count)).data(), values.data(), 4 * count);
      return held.back().as<int32_t>();
    };
    const auto zero = [](int) { return 0; };
    const RowTables tables{.tokens = table(int64_t{seqs} * longest, zero),
                           .lengths = table(seqs, [&](int i) { return length_of(i) - query; }),
                           .blocks = table(std::ssize(blocks), [&](int i) { return blocks[i]; }),
                           .max_len = longest,
                           .max_blocks = max_blocks,
                           .block_tokens = kBlockTokens};
    const Batch batch{.seqs = seqs,
                      .tokens = tokens,
                      .max_query = query,
                      .rows = table(seqs, [](int i) { return i; }),
                      .starts = table(seqs + 1, [&](int i) { return i * query; }),
                      .lengths = table(seqs, zero),
                      .ids = table(tokens, zero),
                      .positions = table(tokens, zero),
                      .slots = reinterpret_cast<int64_t*>(table(int64_t{2} * tokens, zero))};
    void* workspace = table(backend_->attention_workspace(layer, seqs, tokens) / 4, zero);
    backend_->gather_inputs({.tables = tables, .batch = batch});
    backend_->plan_attention({.layer = layer, .batch = batch, .workspace = workspace});

    const auto cache = [&](int repeat) { return CacheLayer{pages.as<std::byte>() + repeat % layers * layer_bytes}; };
    const double attend = time([&](int repeat) {
      backend_->attend({.layer = layer,
                        .batch = batch,
                        .tables = tables,
                        .q = wide_.view(DType::bf16, tokens, kHidden),
                        .scale = 0.088F,
                        .cache = cache(repeat),
                        .workspace = workspace,
                        .out = {.values = out_.view(DType::e4m3, tokens, kHidden), .format = kStatic}});
    });
    const double rope = time([&](int repeat) {
      backend_->rope_store({.layer = layer,
                            .batch = batch,
                            .qkv = wide_.view(DType::bf16, tokens, 6144),
                            .frequencies = floats_.as<float>(),
                            .cache = cache(repeat),
                            .q = out_.view(DType::bf16, tokens, kHidden)});
    });
    const double operations = 4.0 * kHidden * tokens * (length - (query - 1) / 2.0);
    const double bytes = 1.0 * seqs * length * static_cast<double>(page_bytes) / kBlockTokens;
    fmt::println(
        "{:8} cache, {:3} x {:4} of {:5}{:7}: rope_store {:5.1f}, attend {:7.1f} ({:.0f} TFLOP/s, {:.2f} TB/s)",
        cache_dtype, seqs, query, length, ragged ? " ragged" : "", rope, attend, operations / attend / 1e6,
        bytes / attend / 1e6);
  }

  void print_token_counts() const {
    fmt::print("{:28}", "tokens");
    for (const int tokens : kTokenCounts) fmt::print("{:8}", tokens);
    fmt::println("");
  }

 private:
  static constexpr int kRepeats = 16;

  // Normal numbers, repeating with a period that fits no tile.
  std::vector<std::byte> random_bytes(DType type, int64_t count) {
    std::vector<float> values(std::min<int64_t>(count, 100'003));
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(random_);
    std::vector<std::byte> bytes(count * size_of(type));
    from_floats(values, type, bytes.data());
    for (size_t done = values.size() * size_of(type); done < bytes.size(); done *= 2) {
      std::copy_n(bytes.data(), std::min(done, bytes.size() - done), &bytes[done]);
    }
    return bytes;
  }

  Buffer random_buffer(DType type, int64_t count) {
    Buffer buffer = backend_->allocate(count * size_of(type));
    backend_->upload(buffer.data(), random_bytes(type, count).data(), buffer.bytes());
    return buffer;
  }

  // The median of five replays, for one op.
  double time(const std::function<void(int repeat)>& op) {
    op(0);
    const Graph graph = backend_->capture([&] {
      for (int repeat = 0; repeat < kRepeats; ++repeat) op(repeat);
    });
    const std::unique_ptr<Fence> done = backend_->make_fence();
    std::array<double, 5> times{};
    for (double& time : times) {
      graph();  // keeps the device busy while the timed one is launched
      done->record();
      graph();
      done->wait();
      const auto start = std::chrono::steady_clock::now();
      done->record();
      done->wait();
      time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / kRepeats;
    }
    std::ranges::sort(times);
    return times[2];
  }

  void by_tokens(const std::string& name, const std::function<void(int tokens, int repeat)>& op) {
    fmt::print("{:28}", name);
    for (const int tokens : kTokenCounts) fmt::print("{:8.1f}", time([&](int repeat) { op(tokens, repeat); }));
    fmt::println("");
  }

  std::unique_ptr<Backend> backend_ = cuda::make_backend();
  std::mt19937 random_;
  Buffer wide_, fp8_, floats_, out_, scales_;
};

void run() {
  Bench bench;
  bench.print_token_counts();
  for (const int parts : {1, 2}) {
    bench.linear("qkv", 6144, kHidden, parts);
    bench.linear("o", kHidden, kHidden, parts);
    bench.linear("gate_up", 2 * kMlp, kHidden, parts);
    bench.linear("down", kHidden, kMlp, parts);
  }
  bench.activations("static", kStatic);
  bench.activations("by token", kByToken);
  for (const DType cache : {DType::e4m3, DType::bf16}) {
    for (const auto& [seqs, length] : {std::pair{1, 256}, {1, 16000}, {8, 640}, {64, 1128}, {64, 4096}, {512, 192}}) {
      bench.attention(cache, seqs, 1, length);
    }
    bench.attention(cache, 64, 1, 4096, true);
    bench.attention(cache, 8, 1000, 1000);
    bench.attention(cache, 1, 4096, 4096);
    bench.attention(cache, 1, 8192, 16000);
  }
}

}  // namespace
}  // namespace quire

int main() {
  try {
    quire::run();
  } catch (const std::exception& error) {
    fmt::println(stderr, "{}", error.what());
    return 1;
  }
}
