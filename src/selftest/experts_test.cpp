#include <algorithm>
#include <cmath>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "base/error.h"
#include "selftest/fixture.h"
#include "selftest/integer_layer.h"
#include "selftest/linear_layer.h"

// Mixtures of experts. A GPU must refuse them.
namespace quire::test {
namespace {

constexpr int kExperts = 5;
constexpr int kHidden = 136;
constexpr int kWidth = 40;

// One of a mixture's two layers, and what an expert's matrix in it makes of some rows.
struct Product {
  const PackedWeight* packed = nullptr;
  std::function<Matrix(int expert, const Matrix& in)> of;
};

struct Routing {
  int tokens = 0;
  int top_k = 0;
  bool normalize = false;
  bool shared = false;
};

Product floating(Backend& backend, const LinearLayer& layer) {
  return {&layer.packed, [&](int expert, const Matrix& in) {
            Device device(backend);
            const Matrix all = layer.example(device, in).second;
            Matrix own(in.rows, all.cols / kExperts);
            for (int64_t row = 0; row < in.rows; ++row) {
              std::ranges::copy(all[row].subspan(expert * own.cols, own.cols), own[row].begin());
            }
            return own;
          }};
}

// Every other expert has its inputs in an order of its own.
class IntegerExperts {
 public:
  IntegerExperts(Backend& backend, Random& random, DType dtype, IntegerScheme scheme, bool up) {
    std::vector<WeightPart> parts;
    for (int expert = 0; expert < kExperts; ++expert) {
      scheme.groups.reordered = expert % 2 == 1;
      const std::vector<int> heights = up ? std::vector{kWidth, kWidth} : std::vector{kHidden};
      const IntegerLayer& layer = layers_.emplace_back(random, dtype, scheme, heights, up ? kHidden : kWidth, up);
      parts.insert(parts.end(), layer.parts.begin(), layer.parts.end());
    }
    LayerDesc desc = layers_.front().desc;
    desc.groups.reordered = true;
    desc.experts = kExperts;
    packed_ = backend.pack(backend.select(desc), parts);
    EXPECT_EQ(packed_.values.bytes() + packed_.scales.bytes() + packed_.zeros.bytes() + packed_.order.bytes(),
              packed_.choice.bytes);
  }

  Product product() const {
    return {&packed_, [this](int expert, const Matrix& in) { return std::next(layers_.begin(), expert)->product(in); }};
  }

 private:
  std::list<IntegerLayer> layers_;
  PackedWeight packed_;
};

// A token's weight for each expert.
std::vector<double> route(ConstRow logits, const Routing& routing) {
  std::vector<double> weights(kExperts);
  const std::vector<int32_t> order = by_logit(logits.first(kExperts));
  double total = 0;
  for (int rank = 0; rank < kExperts; ++rank) {
    const double weight = std::exp(logits[order[rank]]);
    if (rank < routing.top_k) weights[order[rank]] = weight;
    if (rank < routing.top_k || !routing.normalize) total += weight;
  }
  for (double& weight : weights) weight /= total;
  return weights;
}

struct Example {
  Example(Random& random, DType dtype, const Routing& routing)
      : routing(routing),
        in(activations(random, routing.tokens, kHidden, dtype)),
        logits(random.matrix(routing.tokens, kExperts + (routing.shared ? 1 : 0), DType::f32)),
        shared(random.matrix(routing.tokens, kHidden, dtype, routing.shared ? 0.3 : 0)) {
    if (routing.tokens <= 4) return;
    std::ranges::fill(logits[1], 0.5);   // all tie
    logits[2][3] = 200;                  // too large for float32's exp
    std::ranges::fill(logits[3], kNan);  // as padding may be
  }

  Matrix run(Backend& backend, const Product& up, const Product& down) const {
    const DType dtype = up.packed->choice.layer.dtype;
    Device device(backend);
    const Tensor out = device.output(in.rows, kHidden, dtype);
    if (routing.shared) device.write(out, shared);
    device->experts({device.input(in, dtype), device.input(logits, DType::f32), routing.top_k, routing.normalize,
                     up.packed, down.packed, routing.shared, out});
    return device.read(out);
  }

  Matrix expected(const Product& up, const Product& down) const {
    std::vector<Matrix> results;
    for (int expert = 0; expert < kExperts; ++expert) {
      Matrix activated = silu_mul(up.of(expert, in));
      round_all(activated.values, up.packed->choice.layer.dtype);
      results.push_back(down.of(expert, activated));
    }
    Matrix sums = shared;
    for (int64_t token = 0; token < in.rows; ++token) {
      for (double& sum : sums[token]) sum /= 1 + std::exp(-logits[token].back());
      if (std::isnan(logits[token][0])) continue;  // which has made the sums NaN
      const std::vector<double> weights = route(logits[token], routing);
      for (int expert = 0; expert < kExperts; ++expert) {
        for (int col = 0; col < kHidden; ++col) sums[token][col] += weights[expert] * results[expert][token][col];
      }
    }
    return sums;
  }

  Routing routing;
  Matrix in;
  Matrix logits;
  Matrix shared;
};

class Mixture {
 public:
  Mixture(Backend& backend, Random& random, DType dtype, const Scheme& scheme)
      : up_(backend, random, dtype, scheme,
            {.parts = std::vector(size_t{2} * kExperts, kWidth),
             .inputs = kHidden,
             .gated = true,
             .experts = kExperts}),
        down_(backend, random, dtype, scheme,
              {.parts = std::vector(size_t{kExperts}, kHidden), .inputs = kWidth, .experts = kExperts}),
        backend_(backend) {}

  Matrix run(const Example& example) const {
    return example.run(backend_, floating(backend_, up_), floating(backend_, down_));
  }

  void check(const Example& example) const {
    // Where the second product rounds its input to FP8, a near-tie may move one value by a step.
    const double step = down_.packed.choice.input.kind == ActFormat::wide ? 0 : 0.02;
    expect_close(fmt::format("{}, {} tokens, top {}", up_.name, example.in.rows, example.routing.top_k), run(example),
                 example.expected(floating(backend_, up_), floating(backend_, down_)), 2 * up_.allowed + step);
  }

 private:
  LinearLayer up_;
  LinearLayer down_;
  Backend& backend_;
};

TEST_P(Ops, ExpertsRunEveryFloatingPointFormat) {
  if (!has(Feature::experts, [&] { backend().experts({}); })) return;
  for (const Scheme& scheme : all_schemes()) {
    Mixture(backend(), random_, dtype(), scheme).check({random_, dtype(), {.tokens = 9, .top_k = 2}});
  }
}

TEST_P(Ops, ExpertsRouteAnyNumberOfTokens) {
  if (!has(Feature::experts, [&] { backend().experts({}); })) return;
  const Mixture mixture(backend(), random_, dtype(), {});
  for (const Routing& routing :
       {Routing{1, 1, true}, Routing{2, 3, false, true}, Routing{33, 2, true, true}, Routing{830, kExperts}}) {
    mixture.check({random_, dtype(), routing});
  }
}

TEST_P(Ops, ExpertsRunIntegerWeights) {
  if (!has(Feature::experts, [&] { backend().experts({}); })) return;
  for (const IntegerScheme& scheme :
       {IntegerScheme{Packing::gptq_v1, 4, {32, true}}, IntegerScheme{Packing::rows, 8}}) {
    const IntegerExperts up(backend(), random_, dtype(), scheme, true);
    const IntegerExperts down(backend(), random_, dtype(), scheme, false);
    const Example example(random_, dtype(), {.tokens = 19, .top_k = 2, .normalize = true});
    expect_close(fmt::format("int{}", scheme.bits), example.run(backend(), up.product(), down.product()),
                 example.expected(up.product(), down.product()), 2 * tolerance(dtype()));
  }
}

TEST_P(Ops, ExpertsGiveATokenTheSameBitsInAnyBatch) {
  if (!has(Feature::experts, [&] { backend().experts({}); })) return;
  const Mixture mixture(backend(), random_, dtype(), {WeightFormat::fp8_channel, kTokenFormat, DType::e4m3});
  Example example(random_, dtype(), {.tokens = 70, .top_k = 3, .shared = true});
  Matrix whole = mixture.run(example);
  for (const int tokens : {9, 1}) {
    for (Matrix* rows : {&example.in, &example.logits, &example.shared, &whole}) rows->resize(tokens, rows->cols);
    expect_close(fmt::format("{} tokens", tokens), mixture.run(example), whole, 0);
  }
}

TEST_P(Ops, ExpertsRefuseAtLoadWhatTheyCannotRun) {
  const LayerDesc layer{.outputs = 64, .inputs = 64, .dtype = dtype(), .experts = gpu() ? 2 : kMaxExperts + 1};
  EXPECT_THROW(backend().select(layer), Error);
}

}  // namespace
}  // namespace quire::test
