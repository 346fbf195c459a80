// Checks and times the four products of a Qwen3-32B AWQ layer, under the chosen plan and under each other one. The
// argument `sm80` chooses that tier, and `bfloat16` that type, for which only the chosen plans run.
#include <bit>
#include <cmath>
#include <cstdio>
#include <list>
#include <optional>

#include "base/error.h"
#include "base/math.h"
#include "bench.h"
#include "cuda/common/kernels.h"
#include "cuda/gemm/gemm.h"
#include "cuda/integer/integer_gemm.h"
#include "cuda/runtime.h"

namespace quire {
namespace {

using cuda::check;
using cuda::integer::Cut;
using cuda::integer::Layout;
using cuda::integer::Plan;

struct Shape {
  const char* name;
  int outputs, inputs;
  bool gated = false;

  int out_width() const { return gated ? outputs / 2 : outputs; }
  double weights() const { return 1.0 * outputs * inputs; }
};

constexpr int kWidth = 5120;
constexpr int kWideWidth = 25600;
constexpr std::array kShapes{Shape{"qkv", 10240, kWidth}, Shape{"o", kWidth, 8192},
                             Shape{"gate_up", 2 * kWideWidth, kWidth, true}, Shape{"down", kWidth, kWideWidth}};
constexpr std::array kCounts{1, 8, 16, 32, 64, 96, 128, 256, 512, 1064, 2048, kMaxTokens};
constexpr int kGroup = 128;
constexpr int kDistinctTokens = 7;  // the input repeats, so that few rows need a reference

// A matrix as AWQ stores it, an input for it, and some columns of their product.
class Example {
 public:
  Example(Bench& bench, const Shape& shape, DType type)
      : shape_(shape),
        type_(type),
        words_(int64_t{shape.inputs} * shape.outputs / 8),
        scales_(int64_t{shape.inputs} / kGroup * shape.outputs) {
    std::mt19937 random;
    constexpr size_t kPeriod = 1'000'003;
    for (size_t i = 0; i < words_.size(); ++i) words_[i] = i < kPeriod ? random() : words_[i - kPeriod];
    std::uniform_real_distribution<float> scale(0.001F, 0.002F);
    for (uint16_t& bits : scales_) bits = float_to_f16(scale(random));
    part.integers = {.packing = Packing::awq,
                     .bits = 4,
                     .outputs = shape.outputs,
                     .codes = {words_.data(), DType::i32, shape.inputs, shape.outputs / 8},
                     .zeros = {&words_[kPeriod / 2], DType::i32, shape.inputs / kGroup, shape.outputs / 8},
                     .scales = {scales_.data(), DType::f16, shape.inputs / kGroup, shape.outputs}};

    const std::vector<std::byte> rows = bench.random_bytes(type, int64_t{kDistinctTokens} * shape.inputs);
    in_ = bench.backend().allocate(int64_t{kMaxTokens} * shape.inputs * size_of(type));
    bench.backend().upload(in_.data(), rows.data(), std::ssize(rows));
    for (int64_t done = std::ssize(rows); done < in_.bytes(); done *= 2) {
      check(cudaMemcpy(in_.as<std::byte>() + done, in_.data(), std::min(done, in_.bytes() - done),
                       cudaMemcpyDeviceToDevice),
            "repeating the input");
    }
    check(cudaDeviceSynchronize(), "repeating the input");
    std::vector<float> values(int64_t{kDistinctTokens} * shape.inputs);
    to_floats(rows.data(), type, values);
    for (int output = 0; output < shape.out_width(); output += kColumnStep) want_.push_back(column(values, output));
  }

  Tensor in(int tokens) const { return in_.view(type_, tokens, shape_.inputs); }

  // The largest relative error of the first, a middle and the last row.
  double error(Backend& backend, const Tensor& out) const {
    double worst = 0;
    std::vector<std::byte> bytes(out.row_bytes());
    std::vector<float> got(out.cols);
    for (const int64_t token : {int64_t{0}, out.rows * 5 / 8, out.rows - 1}) {
      backend.download(bytes.data(), out.slice(token, 1).data, out.row_bytes());
      to_floats(bytes.data(), type_, got);
      double squares = 0;
      double norm = 0;
      for (size_t i = 0; i < want_.size(); ++i) {
        const double want = want_[i].at(token % kDistinctTokens);
        squares += std::pow(got[i * kColumnStep] - want, 2);
        norm += want * want;
      }
      if (std::isnan(squares)) return squares;
      worst = std::max(worst, std::sqrt(squares / norm));
    }
    return worst;
  }

  WeightPart part;

 private:
  static constexpr int kColumnStep = 61;
  using Column = std::array<double, kDistinctTokens>;

  Column dot(const std::vector<float>& in, int output) const {
    const IntegerMatrix& matrix = part.integers;
    Column sums{};
    for (int first = 0; first < shape_.inputs; first += kGroup) {
      const double scale = matrix.scale(output, first / kGroup);
      const int zero = matrix.zero(output, first / kGroup);
      for (int input = first; input < first + kGroup; ++input) {
        const double weight = (matrix.code(output, input) - zero) * scale;
        for (int token = 0; token < kDistinctTokens; ++token)
          sums.at(token) += weight * in[token * shape_.inputs + input];
      }
    }
    return sums;
  }

  Column column(const std::vector<float>& in, int output) const {
    Column values = dot(in, output);
    if (!shape_.gated) return values;
    const Column ups = dot(in, shape_.out_width() + output);
    std::ranges::transform(values, ups, values.begin(),
                           [](double gate, double up) { return gate / (1 + std::exp(-gate)) * up; });
    return values;
  }

  Shape shape_;
  DType type_;
  std::vector<uint32_t> words_;
  std::vector<uint16_t> scales_;
  Buffer in_;
  std::vector<Column> want_;
};

// Changes a plan, or gives none where it does not apply.
struct Variant {
  std::string name;
  std::function<std::optional<Plan>(const Layout&, int tokens, Plan chosen)> plan;
};

// It has a stream and products of its own, since the back end takes no plan.
class Rig {
 public:
  Rig(Bench& bench, DType type)
      : bench_(bench),
        backend_(bench.backend()),
        type_(type),
        gemm_(backend_, stream_.get(), {}),
        out_(backend_.allocate(int64_t{kMaxTokens} * 2 * kWideWidth * size_of(type))) {
    for (const Shape& shape : kShapes) load(shape);
  }

  void time_products(bool all) {
    for (const Loaded& matrix : matrices_) {
      print_head(matrix.shape.name, kCounts);
      fmt::print("{:16}", "width, cut");
      for (const int tokens : kCounts) {
        const auto schedule = gemm_.planner().choose(matrix.layout, tokens).schedule;
        const char* cut = schedule.cut_tiles == 0 ? "n" : schedule.stride % schedule.quota == 0 ? "w" : "a";
        fmt::print("{:7}{}", schedule.width, cut);
      }
      end_line();
      for (const Variant& variant : product_variants(all)) time_product(matrix, variant);
      if (all) time_dense(matrix);
    }
  }

  // The products in their order, with the norms between them and no attention.
  void time_layer(bool all) {
    const std::span counts = std::span(kCounts).first(5);
    const Buffer ones = backend_.uploaded(std::vector<float>(kWidth, 1));
    const Buffer residual = backend_.zeroed(int64_t{counts.back()} * kWidth * size_of(type_));
    const Buffer normed = backend_.allocate(residual.bytes());
    print_head("layer", counts);
    for (const Variant& variant : layer_variants(all)) {
      fmt::print("{:16}", variant.name);
      for (const int tokens : counts) {
        const AddNormArgs norm{.delta = out_.view(type_, tokens, kWidth),
                               .residual = residual.view(type_, tokens, kWidth),
                               .weight = ones.as<float>(),
                               .eps = 1e-6F,
                               .out = {.values = normed.view(type_, tokens, kWidth)}};
        fmt::print("{:8.1f}", time(8, [&](int) {
                     for (const Loaded& matrix : matrices_) {
                       if (matrix.shape.inputs == kWidth) {
                         hopper() ? cuda::sm90::launch(norm, stream_.get()) : cuda::sm80::launch(norm, stream_.get());
                       }
                       multiply(matrix, tokens, *plan_of(matrix, tokens, variant), 0);
                     }
                   }));
      }
      end_line();
    }
  }

  void conclude() const {
    fmt::println("worst error {:.2g}", worst_error_);
    if (wrong_ > 0) fail("{} products, marked with !, were wrong", wrong_);
  }

 private:
  struct Loaded {
    Shape shape;
    Example example;
    Layout layout;
    std::vector<PackedWeight> copies;  // enough that, taken in turn, none is still in L2
  };

  bool hopper() const { return backend_.info().tier == KernelTier::sm90; }

  static void end_line() {
    fmt::println("");
    std::fflush(stdout);
  }

  static void print_head(const char* name, std::span<const int> counts) {
    fmt::print("\n{:16}", name);
    for (const int tokens : counts) fmt::print("{:8}", tokens);
    end_line();
  }

  void load(const Shape& shape) {
    const Choice choice = gemm_.select(
        {shape.outputs, shape.inputs, type_, WeightFormat::int4, {}, shape.gated, {kGroup, true, false, DType::f16}});
    Loaded& matrix = matrices_.emplace_back(shape, Example(bench_, shape, type_), Layout(choice.layer));
    matrix.copies.resize(std::bit_ceil<uint64_t>(ceil_div(int64_t{160} << 20, choice.bytes)));
    std::chrono::duration<double> last{};
    for (PackedWeight& copy : matrix.copies) {
      const auto start = std::chrono::steady_clock::now();
      copy = gemm_.pack(choice, {&matrix.example.part, 1});
      last = std::chrono::steady_clock::now() - start;
    }
    fmt::print("{}: {}, packed at {:.1f} GB/s", shape.name, choice.kernel, 1e-9 * choice.bytes / last.count());
    end_line();
  }

  Variant with_cut(const char* name, Cut cut) const {
    return {name, [this, cut](const Layout& layout, int tokens, const Plan& chosen) {
              return gemm_.planner().make(layout, tokens, chosen.tile, cut);
            }};
  }

  static Variant as_chosen() {
    return {"chosen", [](const Layout&, int, const Plan& chosen) { return chosen; }};
  }

  std::vector<Variant> product_variants(bool all) const {
    if (!all) return {as_chosen()};
    std::vector variants{as_chosen(), with_cut("cut: none", Cut::none), with_cut("cut: within", Cut::within),
                         with_cut("cut: across", Cut::across)};
    const auto tiles = gemm_.planner().tiles();
    for (int tile = 1; tile < std::ssize(tiles); ++tile) {
      const int width = tiles[tile].width;
      variants.push_back({fmt::format("{} {}, across", width, tiles[tile].warpwise ? "mma" : "wgmma"),
                          [=, this](const Layout& layout, int tokens, const Plan&) -> std::optional<Plan> {
                            if (4 * tokens < width || (width < 64 && tokens > 2 * width)) return {};
                            return gemm_.planner().make(layout, tokens, tile, Cut::across);
                          }});
    }
    return variants;
  }

  std::vector<Variant> layer_variants(bool all) const {
    if (!all) return {as_chosen()};
    std::vector variants{as_chosen(), with_cut("cut: within", Cut::within), with_cut("cut: across", Cut::across)};
    variants.push_back({"gate_up whole", [this](const Layout& layout, int tokens, const Plan& chosen) {
                          return layout.gated ? gemm_.planner().make(layout, tokens, chosen.tile, Cut::none) : chosen;
                        }});
    if (!hopper()) return variants;
    for (const auto& [window, ring] : {std::pair{2, 216}, {5, 216}, {18, 216}, {3, 160}, {3, 108}}) {
      variants.push_back({fmt::format("window {}, {}K", window, ring), [=](const Layout&, int, Plan plan) {
                            plan.window = window;
                            plan.ring_bytes = ring << 10;
                            return plan;
                          }});
    }
    return variants;
  }

  std::optional<Plan> plan_of(const Loaded& matrix, int tokens, const Variant& variant) const {
    return variant.plan(matrix.layout, tokens, gemm_.planner().choose(matrix.layout, tokens));
  }

  Tensor out(const Loaded& matrix, int tokens) const { return out_.view(type_, tokens, matrix.shape.out_width()); }

  void multiply(const Loaded& matrix, int tokens, const Plan& plan, int repeat) const {
    gemm_.multiply(matrix.example.in(tokens), matrix.copies[repeat % matrix.copies.size()], out(matrix, tokens), plan);
  }

  static int repeats_for(int tokens) { return tokens <= 256 ? 16 : tokens <= 2048 ? 8 : 2; }

  // Microseconds for one op: the best of two replays, each of which follows another.
  double time(int repeats, const std::function<void(int repeat)>& op) const {
    cudaStream_t stream = stream_.get();
    op(0);
    cudaGraph_t recorded = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing");
    for (int repeat = 0; repeat < repeats; ++repeat) op(repeat);
    check(cudaStreamEndCapture(stream, &recorded), "capturing");
    const cuda::Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
    cudaGraphExec_t made = nullptr;
    check(cudaGraphInstantiate(&made, recorded), "building a graph");
    const cuda::Owned<cudaGraphExec_t, cudaGraphExecDestroy> replay(made);
    std::array<cuda::Event, 3> ends;
    for (cuda::Event& end : ends) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreate(&event), "making an event");
      end.reset(event);
      check(cudaGraphLaunch(made, stream), "launching a graph");
      check(cudaEventRecord(event, stream), "recording an event");
    }
    check(cudaStreamSynchronize(stream), "running products");
    std::array<float, 2> times{};
    for (int i = 0; i < 2; ++i)
      check(cudaEventElapsedTime(&times.at(i), ends.at(i).get(), ends.at(i + 1).get()), "timing");
    return 1e3 * std::ranges::min(times) / repeats;
  }

  void time_product(const Loaded& matrix, const Variant& variant) {
    const double allowed = (matrix.shape.gated ? 2 : 1) * (type_ == DType::bf16 ? 0x1p-7 : 0x1p-10);
    std::vector<double> times;
    fmt::print("{:16}", variant.name);
    for (const int tokens : kCounts) {
      const std::optional<Plan> plan = plan_of(matrix, tokens, variant);
      if (!plan) {
        fmt::print("{:8}", "");
        continue;
      }
      backend_.fill(out_.data(), 0xff, out(matrix, tokens).bytes());
      times.push_back(time(repeats_for(tokens), [&](int repeat) { multiply(matrix, tokens, *plan, repeat); }));
      const double error = matrix.example.error(backend_, out(matrix, tokens));
      const bool right = error <= allowed;
      worst_error_ = std::max(worst_error_, error);
      wrong_ += right ? 0 : 1;
      fmt::print("{:>8}", fmt::format("{}{:.1f}", right ? "" : "!", times.back()));
    }
    if (times.size() == kCounts.size()) {
      fmt::print("  {:.2f} TB/s, {:.0f} TFLOP/s", 1e-6 * matrix.copies.front().choice.bytes / times.front(),
                 2e-6 * matrix.shape.weights() * kMaxTokens / times.back());
    }
    end_line();
  }

  // What the same shape takes with 16-bit weights, where the arithmetic is the bound.
  void time_dense(const Loaded& matrix) {
    const Shape& shape = matrix.shape;
    if (!dense_) dense_.emplace(backend_, stream_.get(), cuda::Options{});
    const PackedWeight weight{
        .choice = dense_->select({shape.outputs, shape.inputs, type_, WeightFormat::wide, {}, shape.gated}),
        .values = bench_.random_buffer(type_, int64_t{shape.outputs} * shape.inputs)};
    fmt::print("{:16}", "16-bit weights");
    for (const int tokens : kCounts) {
      const Activation in{.values = matrix.example.in(tokens)};
      const auto op = [&](int) {
        if (shape.gated && dense_->try_fused({in, &weight, {}, {.values = out(matrix, tokens)}})) return;
        dense_->run({in, &weight, out_.view(type_, tokens, shape.outputs)});
      };
      fmt::print("{:>8}", tokens < 256 ? "" : fmt::format("{:.1f}", time(repeats_for(tokens), op)));
    }
    end_line();
  }

  Bench& bench_;
  Backend& backend_;
  DType type_;
  cuda::Stream stream_ = cuda::make_stream();
  cuda::IntegerGemm gemm_;
  std::optional<cuda::Gemm> dense_;
  Buffer out_;
  std::list<Loaded> matrices_;
  double worst_error_ = 0;
  int wrong_ = 0;
};

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  const bool bfloat16 = std::ranges::count(std::span(argv, argc), std::string_view("bfloat16")) > 0;
  return quire::run_bench(argc, argv, [&](quire::Bench& bench) {
    quire::Rig rig(bench, bfloat16 ? quire::DType::bf16 : quire::DType::f16);
    rig.time_layer(!bfloat16);
    rig.time_products(!bfloat16);
    rig.conclude();
  });
}
