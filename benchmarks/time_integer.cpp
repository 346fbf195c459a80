// Checks and times the products of an AWQ layer of Qwen3-32B, and those of Qwen3-30B-A3B's attention, under the chosen
// plan and under others. The arguments `sm80` and `bfloat16` choose that tier and that type.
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
  bool normed = false;  // a norm comes before it
  bool gated = false;

  int out_width() const { return gated ? outputs / 2 : outputs; }
  double weights() const { return 1.0 * outputs * inputs; }
};

constexpr int kWidth = 5120;
constexpr int kWideWidth = 25600;
constexpr std::array kDenseShapes{Shape{"32B qkv", 10240, kWidth, true}, Shape{"32B o", kWidth, 8192},
                                  Shape{"32B gate_up", 2 * kWideWidth, kWidth, true, true},
                                  Shape{"32B down", kWidth, kWideWidth}};
constexpr std::array kSmallShapes{Shape{"30B-A3B qkv", 5120, 2048, true}, Shape{"30B-A3B o", 2048, 4096}};
constexpr std::array kFewTokens{1, 2, 4, 8, 16, 32, 64};
constexpr std::array kManyTokens{96, 128, 256, 512, 1064, 2048, kMaxTokens};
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

// Gives no plan where it does not apply.
struct Variant {
  std::string name;
  std::function<std::optional<Plan>(const Layout&, int tokens)> plan;
};

class Variants {
 public:
  explicit Variants(const cuda::integer::Planner& planner) : planner_(planner) {}

  std::vector<Variant> for_few_tokens() const {
    return {chosen(),
            {"banded", [this](const Layout& layout, int tokens) { return planner_.choose_banded(layout, tokens); }},
            with_cut("banded, within", Cut::within),
            with_cut("banded, across", Cut::across),
            with_width("16 wide, within", 16),
            with_width("32 wide, within", 32),
            slim()};
  }

  std::vector<Variant> for_many_tokens() const {
    std::vector variants{chosen(), with_cut("none", Cut::none), with_cut("within", Cut::within),
                         with_cut("across", Cut::across)};
    for (int tile = 0; tile < std::ssize(planner_.tiles()); ++tile) {
      const int width = planner_.tiles()[tile].width;
      if (width < 64) continue;
      variants.push_back(
          {fmt::format("{} wide, across", width), [=, this](const Layout& layout, int tokens) -> std::optional<Plan> {
             if (tokens > 2048) return {};
             return planner_.make(layout, tokens, tile, Cut::across);
           }});
    }
    return variants;
  }

 private:
  Variant chosen() const {
    return {"chosen", [this](const Layout& layout, int tokens) { return planner_.choose(layout, tokens); }};
  }

  Variant with_cut(const char* name, Cut cut) const {
    return {name, [this, cut](const Layout& layout, int tokens) {
              return planner_.make(layout, tokens, planner_.choose_banded(layout, tokens).tile, cut);
            }};
  }

  // For several tiles of tokens.
  Variant with_width(const char* name, int width) const {
    return {name, [this, width](const Layout& layout, int tokens) -> std::optional<Plan> {
              if (tokens <= width) return {};
              return planner_.make(layout, tokens, planner_.choose_banded(layout, width).tile, Cut::within);
            }};
  }

  Variant slim() const {
    return {"slim", [this](const Layout& layout, int tokens) -> std::optional<Plan> {
              if (!planner_.allows_slim(layout)) return {};
              return planner_.make_slim(layout, tokens);
            }};
  }

  const cuda::integer::Planner& planner_;
};

// A line of a table. An empty op leaves its cell empty.
struct Row {
  std::string name;
  std::function<std::function<void(int repeat)>(int tokens)> op;
  std::function<bool(int tokens)> is_right;  // after the op, or none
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
    for (const Shape& shape : kDenseShapes) load(dense_, shape);
    for (const Shape& shape : kSmallShapes) load(small_, shape);
  }

  // Many tokens come last, since they heat the GPU.
  void time_all() {
    const Variants variants(gemm_.planner());
    time_layer("32B layer", dense_, variants.for_few_tokens());
    time_layer("30B-A3B norm, qkv, o", small_, variants.for_few_tokens());
    for (const auto* matrices : {&small_, &dense_}) {
      for (const Loaded& matrix : *matrices) time_product(matrix, variants.for_few_tokens(), kFewTokens);
    }
    for (const auto* matrices : {&small_, &dense_}) {
      for (const Loaded& matrix : *matrices) time_product(matrix, variants.for_many_tokens(), kManyTokens);
    }
    fmt::println("worst error {:.2g}", worst_error_);
    if (wrong_ > 0) fail("{} products, marked with !, were wrong", wrong_);
  }

 private:
  using Op = std::function<void(int repeat)>;
  using Replay = cuda::Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  struct Loaded {
    Shape shape;
    Example example;
    Layout layout;
    std::vector<PackedWeight> copies;  // enough that, taken in turn, none is still in L2
  };

  void load(std::list<Loaded>& matrices, const Shape& shape) {
    const Choice choice = gemm_.select(
        {shape.outputs, shape.inputs, type_, WeightFormat::int4, {}, shape.gated, {kGroup, true, false, DType::f16}});
    Loaded& matrix = matrices.emplace_back(shape, Example(bench_, shape, type_), Layout(choice.layer));
    matrix.copies.resize(std::bit_ceil<uint64_t>(ceil_div(int64_t{128} << 20, choice.bytes)));
    std::chrono::duration<double> last{};
    for (PackedWeight& copy : matrix.copies) {
      const auto start = std::chrono::steady_clock::now();
      copy = gemm_.pack(choice, {&matrix.example.part, 1});
      last = std::chrono::steady_clock::now() - start;
    }
    fmt::println("{}: {}, {:.1f} MB, packed at {:.1f} GB/s", shape.name, choice.kernel, 1e-6 * choice.bytes,
                 1e-9 * choice.bytes / last.count());
  }

  Tensor out(const Loaded& matrix, int tokens) const { return out_.view(type_, tokens, matrix.shape.out_width()); }

  void multiply(const Loaded& matrix, int tokens, const Plan& plan, int repeat) const {
    gemm_.multiply(matrix.example.in(tokens), matrix.copies[repeat % matrix.copies.size()], out(matrix, tokens), plan);
  }

  // The products in their order, with the norms between them and no attention.
  void time_layer(const char* name, const std::list<Loaded>& matrices, const std::vector<Variant>& variants) {
    const int width = matrices.front().shape.inputs;
    const Buffer ones = backend_.uploaded(std::vector<float>(width, 1));
    const Buffer residual = backend_.zeroed(int64_t{kFewTokens.back()} * width * size_of(type_));
    const Buffer normed = backend_.allocate(residual.bytes());
    const auto norm = [&](int tokens) {
      const AddNormArgs args{.delta = out_.view(type_, tokens, width),
                             .residual = residual.view(type_, tokens, width),
                             .weight = ones.as<float>(),
                             .eps = 1e-6F,
                             .out = {.values = normed.view(type_, tokens, width)}};
      const bool hopper = backend_.info().tier == KernelTier::sm90;
      hopper ? cuda::sm90::launch(args, stream_.get()) : cuda::sm80::launch(args, stream_.get());
    };
    std::vector<Row> rows;
    rows.reserve(variants.size());
    for (const Variant& variant : variants) {
      rows.push_back({variant.name, [&](int tokens) -> Op {
                        if (!variant.plan(matrices.front().layout, tokens)) return {};
                        return [&, tokens](int repeat) {
                          for (const Loaded& matrix : matrices) {
                            if (matrix.shape.normed) norm(tokens);
                            if (const auto plan = variant.plan(matrix.layout, tokens))
                              multiply(matrix, tokens, *plan, repeat);
                          }
                        };
                      }});
    }
    print_table(name, kFewTokens, rows, static_cast<int>(matrices.front().copies.size()));
  }

  void time_product(const Loaded& matrix, const std::vector<Variant>& variants, std::span<const int> counts) {
    const Shape& shape = matrix.shape;
    const auto is_right = [&](int tokens) {
      const double error = matrix.example.error(backend_, out(matrix, tokens));
      worst_error_ = std::max(worst_error_, error);
      backend_.fill(out_.data(), 0xff, out(matrix, tokens).bytes());
      return error <= (shape.gated ? 2 : 1) * (type_ == DType::bf16 ? 0x1p-7 : 0x1p-10);
    };
    std::vector<Row> rows;
    rows.reserve(variants.size() + 1);
    for (const Variant& variant : variants) {
      const auto op = [&](int tokens) -> Op {
        const std::optional<Plan> plan = variant.plan(matrix.layout, tokens);
        if (!plan) return {};
        return [&, tokens, plan = *plan](int repeat) { multiply(matrix, tokens, plan, repeat); };
      };
      rows.push_back({variant.name, op, is_right});
    }
    const bool many = counts.front() == kManyTokens.front();
    if (many) rows.push_back(wide_row(matrix));
    print_table(shape.name, counts, rows, std::max(16, static_cast<int>(matrix.copies.size())));

    fmt::print("{:28}", "banded: width, cut");
    for (const int tokens : counts) {
      const auto schedule = gemm_.planner().choose_banded(matrix.layout, tokens).schedule;
      const char* cut = schedule.cut_tiles == 0 ? "n" : schedule.stride % schedule.quota == 0 ? "w" : "a";
      fmt::print("{:7}{}", schedule.width, cut);
    }
    fmt::println("");
  }

  // What the same shape takes with 16-bit weights, where the arithmetic is the bound.
  Row wide_row(const Loaded& matrix) {
    const Shape& shape = matrix.shape;
    if (!wide_) wide_.emplace(backend_, stream_.get(), cuda::Options{});
    wide_weight_ = {.choice = wide_->select({shape.outputs, shape.inputs, type_, WeightFormat::wide, {}, shape.gated}),
                    .values = bench_.random_buffer(type_, int64_t{shape.outputs} * shape.inputs)};
    return {"16-bit weights", [&](int tokens) -> Op {
              if (tokens < 256) return {};
              return [&, tokens](int) {
                const Activation in{.values = matrix.example.in(tokens)};
                if (shape.gated && wide_->try_fused({in, &wide_weight_, {}, {.values = out(matrix, tokens)}})) return;
                wide_->run({in, &wide_weight_, out_.view(type_, tokens, shape.outputs)});
              };
            }};
  }

  // A graph has `repeats` ops, or fewer with many tokens.
  void print_table(const char* name, std::span<const int> counts, const std::vector<Row>& rows, int repeats) {
    std::vector<std::string> lines(rows.size());
    fmt::print("\n{:28}", name);
    for (const int tokens : counts) {
      fmt::print("{:8}", tokens);
      const int ops = tokens <= 256 ? repeats : tokens <= 2048 ? 8 : 2;
      std::vector<Replay> replays(rows.size());
      std::vector<bool> wrong(rows.size());
      for (size_t i = 0; i < rows.size(); ++i) {
        const Op op = rows[i].op(tokens);
        if (!op) continue;
        check(cudaDeviceSynchronize(), "clearing the output");
        op(0);
        check(cudaStreamSynchronize(stream_.get()), rows[i].name.c_str());
        wrong[i] = rows[i].is_right && !rows[i].is_right(tokens);
        replays[i] = record(ops, op);
      }
      wrong_ += static_cast<int>(std::ranges::count(wrong, true));
      const std::vector<double> times = race(replays);
      for (size_t i = 0; i < rows.size(); ++i) {
        lines[i] +=
            fmt::format("{:>8}", replays[i] ? fmt::format("{}{:.1f}", wrong[i] ? "!" : "", times[i] / ops) : "");
      }
    }
    fmt::println("");
    for (size_t i = 0; i < rows.size(); ++i) fmt::println("{:28}{}", rows[i].name, lines[i]);
    std::fflush(stdout);
  }

  Replay record(int repeats, const Op& op) const {
    cudaGraph_t recorded = nullptr;
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "capturing");
    for (int repeat = 0; repeat < repeats; ++repeat) op(repeat);
    check(cudaStreamEndCapture(stream_.get(), &recorded), "capturing");
    const cuda::Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
    cudaGraphExec_t made = nullptr;
    check(cudaGraphInstantiate(&made, recorded), "building a graph");
    return Replay(made);
  }

  // Microseconds for each. After a round to warm up they run forwards and then backwards, so that heat favours none.
  std::vector<double> race(const std::vector<Replay>& replays) const {
    const size_t count = replays.size();
    const auto runner = [&](size_t turn) { return turn < 2 * count ? turn % count : 3 * count - 1 - turn; };
    std::vector<cuda::Event> ends(3 * count);
    for (cuda::Event& end : ends) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreate(&event), "making an event");
      end.reset(event);
    }
    check(cudaDeviceSynchronize(), "clearing the output");
    for (size_t turn = 0; turn < ends.size(); ++turn) {
      if (const Replay& replay = replays[runner(turn)])
        check(cudaGraphLaunch(replay.get(), stream_.get()), "launching a graph");
      check(cudaEventRecord(ends[turn].get(), stream_.get()), "recording an event");
    }
    check(cudaStreamSynchronize(stream_.get()), "running products");
    std::vector<double> times(count);
    for (size_t turn = count; turn < ends.size(); ++turn) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, ends[turn - 1].get(), ends[turn].get()), "timing");
      times[runner(turn)] += 1e3 * milliseconds / 2;
    }
    return times;
  }

  Bench& bench_;
  Backend& backend_;
  DType type_;
  cuda::Stream stream_ = cuda::make_stream();
  cuda::IntegerGemm gemm_;
  std::optional<cuda::Gemm> wide_;
  PackedWeight wide_weight_;
  Buffer out_;
  std::list<Loaded> dense_;
  std::list<Loaded> small_;
  double worst_error_ = 0;
  int wrong_ = 0;
};

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  const bool bfloat16 = std::ranges::count(std::span(argv, argc), std::string_view("bfloat16")) > 0;
  return quire::run_bench(argc, argv, [&](quire::Bench& bench) {
    quire::Rig(bench, bfloat16 ? quire::DType::bf16 : quire::DType::f16).time_all();
  });
}
