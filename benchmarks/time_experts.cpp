// Times the op `experts` for a layer of Qwen3-30B-A3B in GPTQ-Int4 and of Mixtral-8x7B in FP8, with each plan. The
// argument `sm80` chooses that tier, and `brief` leaves out all plans but the planner's.
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>
#include <set>

#include "base/math.h"
#include "bench.h"
#include "cuda/experts/trials.h"

namespace quire {
namespace {

constexpr std::array kTokens{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1064, 2048, 4096, 8192};
constexpr int kMostLayerTokens = 128;
constexpr int kRoutings = 16;  // taken in turn, so that no expert is still in L2 when it is picked again

struct Model {
  const char* name;
  int experts, top_k, hidden, width;
  DType dtype;
  WeightFormat weights;
  int layers;        // taken in turn too
  double flop_rate;  // of the tensor cores, a microsecond: what cuBLASLt reaches on an H200
};

constexpr std::array kModels{
    Model{"Qwen3-30B-A3B Int4", 128, 8, 2048, 768, DType::f16, WeightFormat::int4, 4, 700e6},
    Model{"Mixtral-8x7B FP8", 8, 2, 4096, 14336, DType::bf16, WeightFormat::fp8_tensor, 2, 1280e6}};

// An empty one is left to the planner.
struct Forced {
  std::optional<cuda::ProductPlan> up, down;
};

class Mixture {
 public:
  // The back end follows `forced`.
  Mixture(Bench& bench, const Model& model, Forced& forced)
      : backend_(bench.backend()),
        forced_(forced),
        model_(model),
        memory_rate_(backend_.info().name.find("H200") == std::string::npos ? 3.0e6 : 4.4e6),
        in_(bench.random_buffer(model.dtype, int64_t{kMaxTokens} * model.hidden)),
        out_(backend_.allocate(in_.bytes())),
        residual_(bench.random_buffer(model.dtype, int64_t{kMostLayerTokens} * model.hidden)),
        normed_(backend_.allocate(residual_.bytes())),
        norm_weights_(backend_.uploaded(std::vector(model.hidden, 1.0F))),
        routed_(backend_.allocate(int64_t{kMostLayerTokens} * model.experts * size_of(DType::f32))),
        host_logits_(int64_t{kMaxTokens + kRoutings * kShift} * model.experts) {
    std::mt19937 random;
    std::normal_distribution<float> normal;
    for (float& logit : host_logits_) logit = normal(random);
    logits_ = backend_.uploaded(host_logits_);

    const LayerDesc router{model.experts, model.hidden, model.dtype};
    for (int routing = 0; routing < kRoutings; ++routing) {
      std::vector<std::byte> bytes = bench.random_bytes(model.dtype, router.outputs * router.inputs);
      const WeightPart part{.values = {bytes.data(), model.dtype, router.outputs, router.inputs}};
      routers_.push_back(backend_.pack(backend_.select(router), std::vector{part}));
    }

    const int64_t count = int64_t{model.hidden} * model.width;
    codes_ = bench.random_bytes(DType::e4m3, count);
    if (model.weights == WeightFormat::int4) {
      for (std::byte& pair : codes_) pair = static_cast<std::byte>(random() | 0x11);  // centred on the zero point
      scales_.resize(count / kScaleGroup * size_of(DType::f16));
      from_floats(std::vector(count / kScaleGroup, 0.005F), DType::f16, scales_.data());
    }
    const auto start = std::chrono::steady_clock::now();
    for (int layer = 0; layer < model.layers; ++layer) layers_.emplace_back(pack(true), pack(false));
    fmt::println("\n{}: {}; {:.0f} MB a layer, packed in {:.0f} ms", model.name, layers_[0].first.choice.kernel,
                 layer_bytes() / 1e6, microseconds_since(start) / 1e3 / model.layers);
  }

  // A column is timed at a stretch, since long products lower the GPU's clock for a while.
  void print(bool every_plan) {
    for (const int tokens : kTokens) floors_.push_back(floor(tokens));
    add("tokens", [](int tokens) { return fmt::format("{}", tokens); });
    add("floor", [this](int tokens) { return number(floor_of(tokens)); });
    add("planned", [this](int tokens) { return number(time(tokens)); });
    add("norm + router",
        [this](int tokens) { return tokens > kMostLayerTokens ? "" : number(time_layer(tokens, false)); });
    add("norm + router + planned",
        [this](int tokens) { return tokens > kMostLayerTokens ? "" : number(time_layer(tokens, true)); });
    if (every_plan) add_plans();

    for (const int tokens : kTokens) {
      for (Row& row : rows_) row.line += fmt::format("{:>6}", row.cell(tokens));
    }
    for (const Row& row : rows_) fmt::println("{}", row.line);
    std::fflush(stdout);
  }

 private:
  static constexpr int kShift = 67;  // rows of logits from one routing to the next

  struct Row {
    std::string line;
    std::function<std::string(int tokens)> cell;
  };

  static double microseconds_since(std::chrono::steady_clock::time_point start) {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

  static std::string number(double value) { return fmt::format("{:.{}f}", value, value < 100 ? 1 : 0); }

  void add(const std::string& name, std::function<std::string(int tokens)> cell) {
    rows_.push_back({fmt::format("{:26}", name), std::move(cell)});
  }

  PackedWeight pack(bool up) {
    const int64_t rows = up ? model_.width : model_.hidden;
    const int64_t inputs = up ? model_.hidden : model_.width;
    LayerDesc layer{(up ? 2 : 1) * rows, inputs, model_.dtype, model_.weights, {}, up};
    layer.experts = model_.experts;
    WeightPart part;
    if (model_.weights == WeightFormat::int4) {
      layer.groups = {.size = kScaleGroup, .scale_type = DType::f16};
      part.integers = {.packing = Packing::gptq,
                       .bits = 4,
                       .outputs = rows,
                       .codes = {codes_.data(), DType::i32, inputs / 8, rows},
                       .scales = {scales_.data(), DType::f16, inputs / kScaleGroup, rows}};
    } else {
      layer.input = kStatic;
      part = {.values = {codes_.data(), DType::e4m3, rows, inputs}, .scales = {0.015F}};
    }
    return backend_.pack(backend_.select(layer), std::vector(size_t{up ? 2U : 1U} * model_.experts, part));
  }

  double layer_bytes() const {
    return static_cast<double>(layers_[0].first.choice.bytes + layers_[0].second.choice.bytes);
  }

  cuda::ExpertsProblem problem(int tokens) const {
    return {layers_[0].first.choice, layers_[0].second.choice, tokens, model_.top_k, backend_.info().tier};
  }

  // The longer of reading the experts that are picked, and of the arithmetic.
  double floor(int tokens) const {
    double used = 0;
    std::vector<int> order(model_.experts);
    for (int routing = 0; routing < kRoutings; ++routing) {
      std::set<int> picked;
      for (int token = 0; token < tokens && std::ssize(picked) < model_.experts; ++token) {
        const float* logits = &host_logits_[int64_t{routing * kShift + token} * model_.experts];
        std::iota(order.begin(), order.end(), 0);
        std::ranges::partial_sort(order, order.begin() + model_.top_k, std::greater(),
                                  [&](int i) { return logits[i]; });
        picked.insert(order.begin(), order.begin() + model_.top_k);
      }
      used += static_cast<double>(picked.size()) / kRoutings;
    }
    return std::max(used / model_.experts * layer_bytes() / memory_rate_,
                    6.0 * tokens * model_.top_k * model_.hidden * model_.width / model_.flop_rate);
  }

  double floor_of(int tokens) const { return floors_[std::ranges::find(kTokens, tokens) - kTokens.begin()]; }

  void add_plans() {
    const cuda::ExpertsProblem least = problem(1);
    for (const bool up : {true, false}) {
      for (const cuda::ProductPlan& plan : list_plans(least, up ? least.up : least.down)) {
        if (plan.kernel != cuda::ExpertsKernel::lone) {
          add((up ? "up " : "down ") + describe(plan), [=, this](int tokens) { return time_plan(plan, up, tokens); });
        } else if (up) {
          add("both lone", [this](int tokens) { return time_lone(tokens, false); });
          add("norm + router + both lone", [this](int tokens) { return time_lone(tokens, true); });
        }
      }
    }
    add("planned, again", [this](int tokens) { return number(time(tokens)); });
  }

  std::string time_lone(int tokens, bool in_layer) {
    if (tokens > 16 || !problem(tokens).can_be_lone()) return "";
    constexpr cuda::ProductPlan kLone{cuda::ExpertsKernel::lone};
    forced_ = {kLone, kLone};
    const double microseconds = in_layer ? time_layer(tokens, true) : time(tokens);
    forced_ = {};
    return number(microseconds);
  }

  // The plan for one product, and the planner's for the other unless that is lone.
  std::string time_plan(const cuda::ProductPlan& plan, bool up, int tokens) {
    const int mean = tokens * model_.top_k / model_.experts;
    if (mean > (plan.height >= 128 ? 4096 : 4 * plan.height) || mean < plan.height / 8 - 1) return "";
    const bool lone = plan_experts(problem(tokens), backend_.info().processors).up.kernel == cuda::ExpertsKernel::lone;
    const auto other = lone ? std::optional(plan) : std::nullopt;
    forced_ = {up ? plan : other, up ? other : plan};
    const double microseconds = time(tokens);
    forced_ = {};
    return number(microseconds);
  }

  void run_op(int repeat, const Tensor& in, const Tensor& logits) {
    const auto& [up, down] = layers_[repeat % layers_.size()];
    backend_.experts(
        {in, logits, model_.top_k, true, &up, &down, false, out_.view(model_.dtype, in.rows, model_.hidden)});
  }

  double time(int tokens) {
    return time_graph(floor_of(tokens), [&](int repeat) {
      run_op(repeat, in_.view(model_.dtype, tokens, model_.hidden),
             logits_.view(DType::f32, 0, model_.experts).slice(int64_t{repeat} * kShift, tokens));
    });
  }

  // The routers pick other experts than the floor counts, but the same in every run.
  double time_layer(int tokens, bool with_op) {
    const Activation normed{.values = normed_.view(model_.dtype, tokens, model_.hidden)};
    const Tensor logits = routed_.view(DType::f32, tokens, model_.experts);
    return time_graph(with_op ? floor_of(tokens) : 0, [&](int repeat) {
      backend_.add_norm({.residual = residual_.view(model_.dtype, tokens, model_.hidden),
                         .weight = norm_weights_.as<float>(),
                         .eps = 1e-5F,
                         .out = normed});
      backend_.linear({normed, &routers_[repeat], logits});
      if (with_op) run_op(repeat, normed.values, logits);
    });
  }

  // Of one `work` in a graph of several. The graph runs once untimed, and long enough for a clock to be read.
  double time_graph(double least, const std::function<void(int repeat)>& work) {
    const int repeats = least > 1000 ? 2 : least > 300 ? 8 : kRoutings;
    const Graph graph = backend_.capture([&] {
      for (int repeat = 0; repeat < repeats; ++repeat) work(repeat);
    });
    const int replays = std::max(1, static_cast<int>(3000 / (repeats * (least + 10))));
    const std::unique_ptr<Fence> begun = backend_.make_fence();
    const std::unique_ptr<Fence> done = backend_.make_fence();
    graph();
    begun->record();
    graph();
    begun->wait();
    const auto start = std::chrono::steady_clock::now();
    for (int replay = 1; replay < replays; ++replay) graph();
    done->record();
    done->wait();
    return microseconds_since(start) / (repeats * replays);
  }

  Backend& backend_;
  Forced& forced_;
  const Model& model_;
  double memory_rate_;  // bytes a microsecond
  Buffer in_, out_, logits_, residual_, normed_, norm_weights_, routed_;
  std::vector<float> host_logits_;
  std::vector<std::byte> codes_, scales_;  // of every matrix
  std::vector<std::pair<PackedWeight, PackedWeight>> layers_;
  std::vector<PackedWeight> routers_;
  std::vector<double> floors_;
  std::vector<Row> rows_;
};

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  const bool brief = std::ranges::count(std::span(argv, argc), std::string_view("brief")) > 0;
  quire::Forced forced;
  const auto adjust = [&](quire::cuda::ExpertsPlan& plan) {
    plan = {forced.up.value_or(plan.up), forced.down.value_or(plan.down)};
  };
  const auto print = [&](quire::Bench& bench) {
    for (const quire::Model& model : quire::kModels) quire::Mixture(bench, model, forced).print(!brief);
  };
  return quire::run_bench(argc, argv, print, {.adjust_experts = adjust});
}
