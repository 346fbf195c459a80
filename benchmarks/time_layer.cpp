// Times whole decoder layers, one after another. Each kernel overlaps the next one's start, so their own times do not
// add up to this. With the argument `search` it also looks for better plans of the first model's products.
#include <bit>

#include "paged_batch.h"
#include "plan_search.h"

namespace quire {
namespace {

struct ModelShape {
  const char* name;
  int hidden;
  int mlp;
  int heads;
  WeightFormat weights;
  ActFormat input;

  bool fp8() const { return weights != WeightFormat::wide; }
};

constexpr int kHeadSize = 128;
constexpr int kKvHeads = 8;
constexpr std::array kModels{
    ModelShape{"Llama-3.1-8B FP8", kHidden, kMlp, 32, WeightFormat::fp8_tensor, kStatic},
    ModelShape{"Llama-3.1-8B BF16", kHidden, kMlp, 32, WeightFormat::wide, {}},
    ModelShape{"Qwen3-0.6B BF16", 1024, 3072, 16, WeightFormat::wide, {}},
};

class Layers {
 public:
  Layers(Bench& bench, const ModelShape& model)
      : bench_(bench),
        model_(model),
        type_(model.fp8() ? DType::e4m3 : DType::bf16),
        queries_(model.heads * kHeadSize),
        attention_{.heads = model.heads,
                   .kv_heads = kKvHeads,
                   .head_size = kHeadSize,
                   .cache_dtype = type_,
                   .block_tokens = PagedBatch::kBlockTokens,
                   .fp8_queries = model.fp8()},
        floats_(bench.random_buffer(DType::f32, kHidden)) {
    const std::vector<std::byte> values = bench.random_bytes(type_, int64_t{2} * model.mlp * model.hidden);
    const auto pack = [&](int outputs, int inputs) {
      const Tensor matrix{const_cast<std::byte*>(values.data()), type_, outputs, inputs};
      const std::vector<WeightPart> shard{{.values = matrix, .scales = std::vector(model.fp8() ? 1 : 0, 3e-4F)}};
      const LayerDesc layer{.outputs = outputs, .inputs = inputs, .weights = model.weights, .input = model.input};
      return bench.backend().pack(bench.backend().select(layer), shard);
    };
    // Enough that, taken in turn, none is still in L2.
    for (uint64_t i = 0; i < std::bit_ceil(ceil_div(size_t{128} << 20, values.size())); ++i) {
      weights_.push_back({pack(queries_ + 2 * kKvHeads * kHeadSize, model.hidden), pack(model.hidden, queries_),
                          pack(2 * model.mlp, model.hidden), pack(model.hidden, model.mlp)});
    }
    for (Buffer& buffer : scratch_) buffer = bench.random_buffer(DType::bf16, int64_t{kMaxTokens} * 2 * model.mlp);
  }

  const AttentionDesc& attention() const { return attention_; }

  double time(const PagedBatch& paged) {
    bench_.backend().plan_attention({attention_, paged.batch, paged.tables, paged.workspace});
    return bench_.time([&](int repeat) { run(paged, repeat); });
  }

 private:
  struct Weights {
    PackedWeight qkv, o, gate_up, down;
  };

  void run(const PagedBatch& paged, int repeat) {
    Backend& backend = bench_.backend();
    const Weights& weights = weights_.at(repeat % weights_.size());
    const int tokens = paged.batch.tokens;
    const auto wide = [&](int buffer, int64_t width) { return scratch_.at(buffer).view(DType::bf16, tokens, width); };
    const auto input = [&](int buffer, int width) {
      return Activation{.values = scratch_.at(buffer).view(type_, tokens, width), .format = model_.input};
    };
    const Tensor delta = wide(0, model_.hidden);
    const Tensor qkv = wide(1, weights.qkv.choice.layer.outputs);
    const Tensor q = scratch_[2].view(attention_.query_dtype(), tokens, queries_);
    const Activation normed = input(3, model_.hidden);
    const Activation attended = input(3, queries_);
    const Activation gated = input(2, model_.mlp);
    const AddNormArgs norm{delta, wide(4, model_.hidden), floats_.as<float>(), 1e-5F, normed};

    backend.add_norm(norm);
    backend.linear({normed, &weights.qkv, qkv});
    backend.rope_store({.layer = attention_,
                        .batch = paged.batch,
                        .qkv = qkv,
                        .frequencies = floats_.as<float>(),
                        .mix = model_.fp8(),
                        .cache = paged.cache(repeat),
                        .q = q});
    backend.attend({.layer = attention_,
                    .batch = paged.batch,
                    .tables = paged.tables,
                    .q = q,
                    .scale = 0.088F,
                    .cache = paged.cache(repeat),
                    .workspace = paged.workspace,
                    .out = attended});
    backend.linear({attended, &weights.o, delta});
    backend.add_norm(norm);
    backend.gated_linear({normed, &weights.gate_up, wide(1, int64_t{2} * model_.mlp), gated});
    backend.linear({gated, &weights.down, delta});
  }

  Bench& bench_;
  ModelShape model_;
  DType type_;
  int queries_;
  AttentionDesc attention_;
  Buffer floats_;
  std::vector<Weights> weights_;
  std::array<Buffer, 5> scratch_;
};

void run(Bench& bench, PlanSearch* search) {
  const std::vector<BatchShape> shapes{{1, 1, 256},   {8, 1, 704},     {24, 1, 2650},
                                       {64, 1, 1128}, {256, 1, 1500},  {128, 1, 4352, false, 4096},
                                       {512, 1, 192}, {1, 2048, 2048}, {8, 1000, 1000}};
  for (const ModelShape& model : kModels) {
    Layers layers(bench, model);
    for (const BatchShape& shape : shapes) {
      const PagedBatch paged(bench, layers.attention(), shape);
      fmt::println("{:18} {:3} x {:4} of {:4}{:7}: {:7.1f}", model.name, shape.seqs, shape.query, shape.length,
                   shape.shared > 0 ? " shared" : "", layers.time(paged));
      if (search && &model == kModels.data() && shape.seqs * shape.query <= 128)
        search->run([&] { return layers.time(paged); });
    }
  }
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  quire::PlanSearch search;
  const bool searches = std::ranges::count(std::span(argv, argc), std::string_view("search")) > 0;
  return quire::run_bench(argc, argv, [&](quire::Bench& bench) { quire::run(bench, searches ? &search : nullptr); },
                          {.adjust_plan = search.adjuster()});
}
