// Every op of a decoder layer gives a token the same bits in any batch, in any chunk and on any number of threads.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <string>
#include <tuple>

#include "fixture.h"

namespace quire::cpu {
namespace {

constexpr int kHeads = 6;
constexpr int kKvHeads = 2;
constexpr int64_t kHeadSize = 32;
constexpr int64_t kHidden = kHeads * kHeadSize;
constexpr int64_t kMlp = 144;
constexpr int64_t kVocabulary = 70;
constexpr int kLengths[] = {150, 1, 67, 20, 9};
constexpr int kRows = std::size(kLengths);
constexpr int kMaxLength = 192;

struct Format {
  DType dtype;
  DType cache;
  WeightFormat weights = WeightFormat::wide;
  ActFormat input;
  bool fp8_queries = false;
  int window = 0;
};

struct Layer {
  Format format;
  Tensor embeddings;  // a row for each place in the token table
  Tensor matrix;      // every weight is cut from it
  Tensor vector;      // and so are norm weights, biases, frequencies and scales
};

struct Plan {
  int block_tokens;
  int most_tokens;  // of one sequence in a step
  int most_seqs;
};

using Results = std::map<std::tuple<int, int, std::string>, std::vector<float>>;  // by row, position and op

class Invariance : public CpuFixture {
 protected:
  static PackedWeight pack(Backend& backend, const Layer& layer, const LayerDesc& shape) {
    const bool blocks = shape.weights == WeightFormat::fp8_block;
    WeightPart part = {.values = {layer.matrix.data, layer.matrix.dtype, shape.outputs, shape.inputs},
                       .bias = {layer.vector.data, DType::f32, 1, shape.outputs}};
    const int64_t scales = ceil_div(shape.outputs, kScaleGroup) * ceil_div(shape.inputs, kScaleGroup);
    for (int64_t i = 0; blocks && i < scales; ++i) part.scales.push_back(0.9F + 0.1F * i);
    return backend.pack(backend.select(shape), {&part, 1});
  }

  // Feeds all the sequences through in random steps.
  Results run(Backend& backend, const Layer& layer, const Plan& plan) {
    const Format& format = layer.format;
    const DType type = format.dtype;
    const AttentionChoice choice = backend.select(AttentionDesc{kHeads, kKvHeads, kHeadSize, type, format.cache,
                                                                plan.block_tokens, format.window, format.fp8_queries});
    constexpr int64_t kQkv = (kHeads + 2 * kKvHeads) * kHeadSize;
    const PackedWeight qkv = pack(backend, layer, {kQkv, kHidden, type, format.weights, format.input});
    const PackedWeight gate_up = pack(backend, layer, {2 * kMlp, kHidden, type, format.weights, format.input, true});
    const PackedWeight head = pack(backend, layer, {kVocabulary, kMlp, type, format.weights, format.input});
    const float* numbers = layer.vector.as<float>();

    const int max_blocks = kMaxLength / plan.block_tokens;
    std::vector<int32_t> tokens(size_t{kRows} * kMaxLength);
    std::vector<int32_t> cached(kRows);
    std::vector<int32_t> blocks(size_t{kRows} * max_blocks);
    std::iota(tokens.begin(), tokens.end(), 0);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, bits_);
    std::vector<RowSampling> sampling(kRows, {.seed = 7, .temperature = 9, .top_p = 0.9F, .logprobs = 0});
    const RowTables tables = {tokens.data(), cached.data(), blocks.data(),    sampling.data(),
                              kMaxLength,    max_blocks,    plan.block_tokens};
    const CacheLayer cache = {tensor(DType::e4m3, std::ssize(blocks), choice.page_bytes).data, 0.3F, 0.7F, 0.11F};

    Results results;
    while (!std::ranges::equal(cached, kLengths)) {
      std::vector<int32_t> rows;
      for (int row = 0; row < kRows; ++row) {
        if (cached[row] < kLengths[row]) rows.push_back(row);
      }
      std::ranges::shuffle(rows, bits_);
      rows.resize(std::min<size_t>(rows.size(), plan.most_seqs));
      std::vector<int32_t> starts = {0};
      for (const int row : rows) {
        starts.push_back(starts.back() + std::min<int>(kLengths[row] - cached[row], 1 + bits_() % plan.most_tokens));
      }
      const int seqs = static_cast<int>(rows.size());
      const int count = starts.back() + static_cast<int>(bits_() % plan.most_seqs);  // with padding
      std::vector<int32_t> lengths(seqs);
      std::vector<int32_t> ids(count);
      std::vector<int32_t> positions(count);
      std::vector<int64_t> slots(count);
      const Batch batch = {
          seqs, count, count, rows.data(), starts.data(), lengths.data(), ids.data(), positions.data(), slots.data()};

      const auto note = [&](const char* op, const Tensor& out) {
        for (int seq = 0; seq < seqs; ++seq) {
          for (int token = starts[seq]; token < starts[seq + 1]; ++token) {
            results[{rows[seq], positions[token], op}] = floats(out.slice(token, 1));
          }
        }
      };
      const auto activation = [&](int64_t width) -> Activation {
        if (format.input.kind == ActFormat::wide) return {tensor(type, count, width)};
        return {tensor(DType::e4m3, count, width), tensor(DType::f32, count, ceil_div(width, kScaleGroup)).as<float>(),
                tensor(type, count, width), format.input};
      };
      const Tensor residual = tensor(type, count, kHidden);
      const Activation normed = activation(kHidden);
      const Tensor projected = tensor(type, count, kQkv);
      const Tensor q = tensor(choice.layer.query_dtype(), count, kHidden);
      const Activation attended = activation(kHidden);
      const Activation gated = activation(kMlp);
      const Tensor logits = tensor(DType::f32, count, kVocabulary);
      void* workspace = tensor(DType::e4m3, 1, backend.attention_workspace(choice.layer, seqs, count)).data;

      backend.gather_inputs({tables, batch});
      backend.take_rows({layer.embeddings, ids.data(), residual});
      backend.add_norm({residual, residual, numbers, 1e-5F, normed});
      backend.linear({normed, &qkv, projected});
      backend.rope_store({choice.layer, batch, projected, numbers, numbers, numbers, 1e-5F, nullptr, true, cache, q});
      backend.plan_attention({choice.layer, batch, tables, workspace});
      // The model's type would hide most changes to the order of a sum, so attention also runs into float32.
      const Activation unrounded = {tensor(DType::f32, count, kHidden)};
      for (const Activation& out : {unrounded, attended}) {
        backend.attend({choice.layer, batch, tables, q, 0.15F, 0, nullptr, cache, workspace, out});
      }
      backend.gated_linear({attended, &gate_up, tensor(type, count, 2 * kMlp), gated});
      backend.linear({gated, &head, logits});
      note("add_norm", normed.values);
      note("linear", projected);
      note("rope_store", q);
      note("attend", unrounded.values);
      note("gated_linear", gated.values);
      note("logits", logits);

      std::vector<int32_t> ended;
      std::vector<int32_t> picks;
      for (int seq = 0; seq < seqs; ++seq) {
        if (lengths[seq] < kLengths[rows[seq]]) continue;
        ended.push_back(rows[seq]);
        picks.push_back(starts[seq + 1] - 1);
      }
      const Tensor picked = tensor(DType::f32, std::ssize(picks), kVocabulary);
      std::vector<Sampled> draws(picks.size());
      backend.take_rows({logits, picks.data(), picked});
      backend.sample({.logits = picked, .rows = ended.data(), .tables = tables, .out = draws.data()});
      for (size_t i = 0; i < draws.size(); ++i) {
        results[{ended[i], 0, "sample"}] = {static_cast<float>(draws[i].token), draws[i].logprob};
      }
    }
    return results;
  }
};

INSTANTIATE_TEST_SUITE_P(, Invariance, testing::ValuesIn(instruction_sets()),
                         [](const auto& set) { return set.param; });

TEST_P(Invariance, EveryOpIgnoresBatchChunksBlocksAndThreads) {
  using enum DType;
  using enum WeightFormat;
  for (const Format& format :
       {Format{bf16, bf16}, Format{f16, f16}, Format{f32, f32},
        Format{bf16, e4m3, fp8_channel, {ActFormat::fp8_token}, true},
        Format{bf16, e5m2, fp8_block, {ActFormat::fp8_group}, false, 70}, Format{f16, e4m3, fp8_channel}}) {
    SCOPED_TRACE(fmt::format("{}, {} cache", format.dtype, format.cache));
    const Layer layer = {format, random(format.dtype, int64_t{kRows} * kMaxLength, kHidden),
                         random(format.weights == fp8_block ? e4m3 : format.dtype, 2 * kHidden, kHidden),
                         random(f32, 2, kHidden)};
    std::vector<float> weights = floats(layer.matrix);
    for (float& weight : weights) weight /= 16;
    from_floats(weights, layer.matrix.dtype, layer.matrix.data);

    const Results want = run(*alone_, layer, {64, 1, 1});
    for (const Plan& plan : {Plan{64, 1, kRows}, Plan{16, 7, 3}, Plan{32, 40, kRows}, Plan{64, 1000, kRows}}) {
      const Results got = run(*threaded_, layer, plan);
      ASSERT_EQ(got.size(), want.size());
      for (const auto& [key, values] : want) {
        ASSERT_TRUE(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }));
        ASSERT_EQ(std::memcmp(got.at(key).data(), values.data(), values.size() * sizeof(float)), 0)
            << testing::PrintToString(key) << " in chunks of up to " << plan.most_tokens;
      }
    }
  }
}

}  // namespace
}  // namespace quire::cpu
