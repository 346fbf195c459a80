#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "base/error.h"
#include "cuda/cuda_backend.h"
#include "selftest/fixture.h"
#include "selftest/integer_layer.h"
#include "selftest/linear_layer.h"

// Products with INT8 inputs, in the shapes that reach each path of a GPU.
namespace quire::test {
namespace {

constexpr IntegerScheme kByToken = {Packing::bytes, 8, {}, {Int8Input::token}};
constexpr IntegerScheme kByRange = {Packing::bytes, 8, {}, {Int8Input::token_range}};
constexpr IntegerScheme kFixed = {Packing::rows, 8, {}, {Int8Input::fixed, 0.02F, 53}};
constexpr IntegerScheme kGrouped = {Packing::rows, 8, {32, true, true, DType::bf16}, {Int8Input::token_range}};

struct Packed {
  Packed(Backend& backend, const IntegerLayer& layer)
      : weight(backend.pack(backend.select(layer.desc), layer.parts)),
        name(fmt::format("{}, on {}", layer.name, weight.choice.kernel)) {}

  PackedWeight weight;
  std::string name;
};

// With a row of zeros, one that has no negative value, and a NaN, as padding may.
Matrix awkward_input(Random& random, int tokens, const LayerDesc& layer) {
  Matrix in = activations(random, tokens, static_cast<int>(layer.inputs), layer.dtype);
  if (tokens > 4) {
    std::ranges::fill(in[1], 0);
    for (double& value : in[2]) value = std::abs(value);
    in[tokens - 2].back() = kNan;
  }
  return in;
}

// Float32 hides no wrong code, and the model's type has stores of its own.
void expect_product(Backend& backend, const Packed& packed, const Matrix& in, const Matrix& want,
                    const std::string& path = "") {
  const LayerDesc& layer = packed.weight.choice.layer;
  Device device(backend);
  const Activation values{.values = device.input(in, layer.dtype)};
  for (const DType type : {DType::f32, layer.dtype}) {
    const Tensor out = device.output(in.rows, layer.outputs, type);
    device->linear({values, &packed.weight, out});
    device.expect(fmt::format("{}{}, {} tokens to {}", packed.name, path, in.rows, type), {.values = out}, want,
                  tolerance(type));
  }
}

void expect_products(Backend& backend, Random& random, const IntegerLayer& layer, const std::vector<int>& counts) {
  const Packed packed(backend, layer);
  for (const int tokens : counts) {
    const Matrix in = awkward_input(random, tokens, layer.desc);
    expect_product(backend, packed, in, layer.product(in));
  }
}

void expect_gated(Backend& backend, const Packed& packed, const Matrix& in, const Matrix& want, ActFormat format,
                  const std::string& path = "") {
  const DType dtype = packed.weight.choice.layer.dtype;
  Device device(backend);
  const Activation out = device.output(in.rows, want.cols, dtype, format);
  device->gated_linear(
      {{.values = device.input(in, dtype)}, &packed.weight, device.output(in.rows, 2 * want.cols, dtype), out});
  // The gate and its multiplier may each be rounded on the way.
  device.expect(fmt::format("{}{}, gated, {} tokens to {}", packed.name, path, in.rows, describe(format)), out, want,
                2 * tolerance(dtype));
}

TEST_P(Ops, Int8LinearOnBothSidesOfEachTileSize) {
  const std::vector counts = gpu() ? std::vector{1, 8, 9, 16, 17, 32, 33, 64, 65, 129, 300} : std::vector{1, 9};
  for (const IntegerScheme& scheme : {kByToken, kByRange, kFixed, kGrouped}) {
    expect_products(backend(), random_, {random_, dtype(), scheme, {200, 40, 40}, 648}, counts);
    expect_products(backend(), random_, {random_, dtype(), scheme, {8}, 8}, {3});
  }
}

TEST_P(Ops, Int8LinearTakesGroupsZeroPointsAndOrders) {
  constexpr IntegerScheme kSchemes[] = {
      {Packing::bytes, 8, {128, false, false, DType::f16}, {Int8Input::token}},
      {Packing::rows, 8, {0, true}, {Int8Input::fixed, 0.03F, -128}},
      {Packing::gptq_v1, 8, {64, true, true}, {Int8Input::fixed, 0.03F, 127}},
      {Packing::gptq, 8, {0, false, true}, {Int8Input::token_range}},
  };
  for (const IntegerScheme& scheme : kSchemes) {
    expect_products(backend(), random_, {random_, dtype(), scheme, {48, 24}, 328}, {1, 37});
  }
}

// The sm80 tier shares these among blocks, through memory that each product must leave clear for the next.
TEST_P(Ops, Int8LinearTakesLongSums) {
  const std::vector counts = gpu() ? std::vector{1, 20, 3, 70, 40} : std::vector{2};
  expect_products(backend(), random_, {random_, dtype(), kByRange, {136}, 8328}, counts);
}

// Every term is the largest that there can be, and there are as many as a GPU takes.
TEST_P(Ops, Int8LinearDoesNotOverflow) {
  constexpr int kInputs = 1 << 16;
  constexpr int kOutputs = 8;
  constexpr float kScale = 0x1p-20F;
  std::vector<int8_t> codes(int64_t{kOutputs} * kInputs, -128);
  std::vector<float> scales(kOutputs, kScale);
  const WeightPart part{.integers = {.packing = Packing::bytes,
                                     .bits = 8,
                                     .outputs = kOutputs,
                                     .codes = {codes.data(), DType::i32, kOutputs, kInputs / 4},
                                     .scales = {scales.data(), DType::f32, kOutputs, 1}}};
  const LayerDesc layer{kOutputs, kInputs, dtype(),   WeightFormat::int8,
                        {},       false,   {kInputs}, {Int8Input::fixed, 1, -128}};
  const PackedWeight packed = backend().pack(backend().select(layer), {&part, 1});
  Device device(backend());
  const Tensor out = device.output(1, kOutputs, DType::f32);
  device->linear({{.values = device.input(Matrix(1, kInputs, kInfinity), dtype())}, &packed, out});
  device.expect(packed.choice.kernel, {.values = out}, Matrix(1, kOutputs, -128.0 * 255 * kInputs * kScale),
                tolerance(DType::f32));
}

TEST_P(Ops, Int8LinearTakesMoreTokensThanOnePass) {
  expect_products(backend(), random_, {random_, dtype(), kByRange, {16}, 40}, {gpu() ? 8192 + 21 : 21});
}

TEST_P(Ops, Int8GatedLinear) {
  for (const IntegerScheme& scheme : {kByToken, kByRange, kGrouped}) {
    const IntegerLayer layer(random_, dtype(), scheme, {168, 168}, 200, true);
    const Packed packed(backend(), layer);
    for (const int tokens : {1, gpu() ? 131 : 7}) {
      const Matrix in = awkward_input(random_, tokens, layer.desc);
      const Matrix want = silu_mul(layer.product(in));
      for (const ActFormat format : {ActFormat{}, kTokenFormat}) expect_gated(backend(), packed, in, want, format);
    }
  }
}

// The most tokens take the largest tiles, several to a block.
TEST_P(Ops, Int8LinearS6GivesATokenTheSameBitsInAnyBatch) {
  const std::vector counts = gpu() ? std::vector{1024, 300, 64, 20, 1} : std::vector{20, 1};
  const IntegerLayer layer(random_, dtype(), kByRange, {gpu() ? 8200 : 72}, 264);
  const Packed packed(backend(), layer);
  Matrix in = activations(random_, counts.front(), 264, dtype());
  Matrix whole;
  for (const int tokens : counts) {
    Device device(backend());
    in.resize(tokens, in.cols);
    const Tensor out = device.output(tokens, layer.desc.outputs, DType::f32);
    device->linear({{.values = device.input(in, dtype())}, &packed.weight, out});
    const bool first = tokens == counts.front();
    whole.resize(tokens, layer.desc.outputs);
    device.expect(fmt::format("{}, {} tokens", packed.name, tokens), {.values = out}, first ? layer.product(in) : whole,
                  first ? tolerance(DType::f32) : 0);
    if (first) whole = device.read(out);
  }
}

// On Hopper each kernel starts before the last has ended, and all the products share one workspace.
TEST_P(Ops, Int8LinearsFollowEachOtherInAGraph) {
  constexpr int kTokens = 5;
  constexpr int kWidth = 520;
  const IntegerLayer plain(random_, dtype(), kByRange, {kWidth}, kWidth);
  const IntegerLayer grouped(random_, dtype(), kGrouped, {kWidth}, kWidth);
  const Packed packed[] = {{backend(), plain}, {backend(), grouped}};
  const std::vector turns{0, 0, 1, 0, 0};
  Device device(backend());
  std::vector stages{device.input(activations(random_, kTokens, kWidth, dtype()), dtype())};
  while (stages.size() <= turns.size()) stages.push_back(device.output(kTokens, kWidth, dtype()));
  const Graph graph = device->capture([&] {
    for (size_t i = 0; i < turns.size(); ++i)
      device->linear({{.values = stages[i]}, &packed[turns[i]].weight, stages[i + 1]});
  });
  for (int replay = 0; replay < 2; ++replay) {
    for (size_t i = 1; i < stages.size(); ++i) device.poison(stages[i]);
    graph();
    for (size_t i = 0; i < turns.size(); ++i) {
      device.expect(fmt::format("{}, product {} of replay {}", packed[turns[i]].name, i, replay),
                    {.values = stages[i + 1]}, (turns[i] == 0 ? plain : grouped).product(device.read(stages[i])),
                    tolerance(dtype()));
    }
  }
}

TEST_P(UntypedOps, Int8LinearOnEveryDenseTile) {
  if (backend().info().tier != KernelTier::sm90) GTEST_SKIP() << "only Hopper has these tiles";
  cuda::sm90::DensePlan forced;
  const auto hopper = cuda::make_backend({.adjust_plan = [&](int, int, auto& plan) { plan = forced; }});
  const IntegerLayer layer(random_, DType::bf16, kByRange, {552, 552}, 904, true);
  const Packed packed(*hopper, layer);
  const Matrix in = awkward_input(random_, 250, layer.desc);
  const Matrix product = layer.product(in);
  const Matrix gated = silu_mul(product);
  for (int tile = 0; tile < std::ssize(cuda::sm90::kDenseTiles); ++tile) {
    const auto [tokens, outputs] = cuda::sm90::kDenseTiles.at(tile);
    forced = {.tile = tile, .cluster_tokens = 1 + tile % 2, .cluster_outputs = tile % 4 == 2 ? 2 : 1};
    const std::string path = fmt::format(" in tiles of {} x {}, {} x {} to a cluster", tokens, outputs,
                                         forced.cluster_tokens, forced.cluster_outputs);
    expect_product(*hopper, packed, in, product, path);
    if (outputs % 32 == 0) expect_gated(*hopper, packed, in, gated, {}, path);
  }
}

TEST_P(Ops, Int8LinearRefusesAtLoadWhatItCannotRun) {
  const auto expect = [&](const std::string& cause, const auto& change) {
    LayerDesc layer{64, 64, dtype(), WeightFormat::int8, {}, false, {32}, {Int8Input::token}};
    change(layer);
    try {
      backend().select(layer);
      ADD_FAILURE() << "no refusal for " << cause;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
    }
  };
  expect("not of 48", [](LayerDesc& layer) { layer.groups.size = 48; });
  expect("FP8 weights", [](LayerDesc& layer) { layer.input = kTokenFormat; });
  expect("the zero point 128", [](LayerDesc& layer) { layer.int8_input = {Int8Input::fixed, 1, 128}; });
  if (!gpu()) return;
  expect("not in float32", [](LayerDesc& layer) { layer.dtype = DType::f32; });
  expect("8-bit weights", [](LayerDesc& layer) { layer.weights = WeightFormat::int4; });
  expect("not 68 and 64", [](LayerDesc& layer) { layer.inputs = 68; });
  expect("not 64 and 60", [](LayerDesc& layer) { layer.outputs = 60; });
  expect("32-bit sums", [](LayerDesc& layer) { layer.inputs = (1 << 16) + 8; });
}

}  // namespace
}  // namespace quire::test
