// Times the four products of a Llama-3.1-8B layer in each FP8 format. The argument `sm80` chooses that tier, and
// `int8` times the W8A8 formats instead, with the rounding of their inputs.
#include <fmt/ranges.h>

#include <bit>

#include "base/math.h"
#include "bench.h"

namespace quire {
namespace {

struct Layer {
  const char* name;
  int inputs;
  std::vector<int> parts;  // the outputs of each matrix that is fused into it
};

struct Format {
  const char* name;
  WeightFormat weights;
  ActFormat input;
  bool parts_differ = false;  // in their scales
  Int8Input int8_input;
};

constexpr std::array kFormats{
    Format{"one scale", WeightFormat::fp8_tensor, kStatic},
    Format{"a scale a part", WeightFormat::fp8_tensor, kStatic, true},
    Format{"row-wise", WeightFormat::fp8_channel, {ActFormat::fp8_token}},
    Format{"block", WeightFormat::fp8_block, {ActFormat::fp8_group}},
    Format{"weights alone", WeightFormat::fp8_channel, {ActFormat::wide}},
};

constexpr std::array kInt8Formats{
    Format{.name = "INT8 static", .weights = WeightFormat::int8, .int8_input = {Int8Input::fixed, 0.03F}},
    Format{.name = "INT8 by token", .weights = WeightFormat::int8, .int8_input = {Int8Input::token}},
    Format{.name = "INT8 with zero points", .weights = WeightFormat::int8, .int8_input = {Int8Input::token_range}},
};

int64_t scale_count(WeightFormat format, int64_t rows, int inputs) {
  if (format == WeightFormat::fp8_block) return ceil_div(rows, kScaleGroup) * ceil_div(inputs, kScaleGroup);
  return format == WeightFormat::fp8_channel ? rows : 1;
}

class Products {
 public:
  explicit Products(Bench& bench)
      : bench_(bench),
        weights_(bench.random_bytes(DType::e4m3, int64_t{2} * kMlp * kHidden)),
        wide_(bench.random_buffer(DType::bf16, int64_t{kMaxTokens} * kMlp)),
        fp8_(bench.random_buffer(DType::e4m3, int64_t{kMaxTokens} * kMlp)),
        scales_(bench.random_buffer(DType::f32, int64_t{kMaxTokens} * kMlp / kScaleGroup)),
        out_(bench.backend().allocate(int64_t{kMaxTokens} * 2 * kMlp * size_of(DType::bf16))) {}

  // A row of times, then the rate of reading weights at the fewest tokens and of arithmetic at the most.
  void time(const Layer& layer, const Format& format) {
    const std::vector<PackedWeight> copies = pack(layer, format);
    const Choice& choice = copies.front().choice;
    const bool wide = choice.input.kind == ActFormat::wide;
    std::vector<double> times;
    for (const int tokens : kTokenCounts) {
      const Activation in{
          .values = wide ? wide_.view(DType::bf16, tokens, layer.inputs) : fp8_.view(DType::e4m3, tokens, layer.inputs),
          .scales = scales_.as<float>(),
          .format = choice.input};
      const Tensor out = out_.view(DType::bf16, tokens, choice.layer.outputs);
      times.push_back(bench_.time([&](int repeat) {
        bench_.backend().linear({.in = in, .weight = &copies.at(repeat % copies.size()), .out = out});
      }));
    }
    const double weights = static_cast<double>(choice.layer.outputs) * layer.inputs;
    fmt::println("{:32}{:8.1f}  {:.2f} TB/s, {:4.0f} TFLOP/s; {}", fmt::format("{}, {}", layer.name, format.name),
                 fmt::join(times, ""), weights / times.front() / 1e6, 2 * weights * kMaxTokens / times.back() / 1e6,
                 choice.kernel);
  }

 private:
  // Enough copies that, taken in turn, none is still in L2.
  std::vector<PackedWeight> pack(const Layer& layer, const Format& format) {
    constexpr int64_t kLeastBytes = int64_t{128} << 20;
    std::vector<WeightPart> shard;
    int64_t outputs = 0;
    for (const int rows : layer.parts) {
      const float scale = format.parts_differ ? 0.01F * static_cast<float>(1 + shard.size()) : 0.01F;
      const Tensor values{&weights_[outputs * layer.inputs], DType::e4m3, rows, layer.inputs};
      if (format.weights == WeightFormat::int8) {
        shard.push_back({.integers = {.packing = Packing::bytes,
                                      .bits = 8,
                                      .outputs = rows,
                                      .codes = {values.data, DType::i32, rows, layer.inputs / 4},
                                      .scales = {row_scales_.data(), DType::f32, rows, 1}}});
      } else {
        shard.push_back({values, std::vector(scale_count(format.weights, rows, layer.inputs), scale)});
      }
      outputs += rows;
    }
    const Choice choice = bench_.backend().select(LayerDesc{.outputs = outputs,
                                                            .inputs = layer.inputs,
                                                            .weights = format.weights,
                                                            .input = format.input,
                                                            .groups = {layer.inputs},
                                                            .int8_input = format.int8_input});
    std::vector<PackedWeight> copies(std::bit_ceil<uint64_t>(ceil_div(kLeastBytes, outputs * layer.inputs)));
    for (PackedWeight& copy : copies) copy = bench_.backend().pack(choice, shard);
    return copies;
  }

  Bench& bench_;
  std::vector<std::byte> weights_;
  std::vector<float> row_scales_ = std::vector(kMlp, 0.01F);
  Buffer wide_, fp8_, scales_, out_;
};

void run(Bench& bench, std::span<const Format> formats) {
  const std::array layers{Layer{"qkv", kHidden, {kHidden, 1024, 1024}}, Layer{"o", kHidden, {kHidden}},
                          Layer{"gate_up", kHidden, {kMlp, kMlp}}, Layer{"down", kMlp, {kHidden}}};
  Products products(bench);
  Bench::print_token_counts();
  for (const Format& format : formats) {
    for (const Layer& layer : layers) {
      if (!format.parts_differ || layer.parts.size() > 1) products.time(layer, format);
    }
  }
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  const bool int8 = std::ranges::count(std::span(argv, argc), std::string_view("int8")) > 0;
  return quire::run_bench(argc, argv, [&](quire::Bench& bench) {
    int8 ? quire::run(bench, quire::kInt8Formats) : quire::run(bench, quire::kFormats);
  });
}
