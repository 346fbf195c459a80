#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"
#include "selftest/fixture.h"
#include "selftest/integer_layer.h"
#include "selftest/linear_layer.h"

// Products with integer weights. A GPU must refuse them.
namespace quire::test {
namespace {

constexpr IntegerScheme kOrdered = {Packing::gptq_v1, 4, {32, true, true, DType::f16}};
constexpr IntegerScheme kW8a8 = {Packing::bytes, 8, {}, {Int8Input::token_range}};
constexpr IntegerScheme kSchemes[] = {
    kOrdered,
    {Packing::gptq_v1, 8, {128, true, false, DType::f16}},
    {Packing::gptq, 4, {128, false, false, DType::bf16}},
    {Packing::gptq, 8, {64, true, true, DType::f32}},
    {Packing::awq, 4, {64, true, false, DType::f16}},
    {Packing::rows, 4, {0, true, false, DType::bf16}},
    {Packing::rows, 8, {32, true, true, DType::bf16}},
    kW8a8,
    {Packing::bytes, 8, {}, {Int8Input::token}},
    {Packing::bytes, 8, {}, {Int8Input::fixed, 0.02F, -37}},
    {Packing::rows, 8, {64, true}, {Int8Input::fixed, 0.03F}},
};

void expect_refusal(const Backend& backend, const LayerDesc& layer, const std::string& cause) {
  try {
    backend.select(layer);
    ADD_FAILURE() << "no refusal for " << cause;
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
  }
}

// Packs the layer, or expects a GPU's refusal and gives nothing.
PackedWeight pack(Backend& backend, const IntegerLayer& layer) {
  if (backend.info().gpu) {
    expect_refusal(backend, layer.desc, "--device cpu");
    return {};
  }
  const int64_t before = backend.memory().allocated;
  PackedWeight packed = backend.pack(backend.select(layer.desc), layer.parts);
  EXPECT_EQ(backend.memory().allocated - before - packed.bias.bytes(), packed.choice.bytes) << layer.name;
  return packed;
}

// In float32, which hides no wrong code and no change to the order of a sum.
Matrix multiply(Backend& backend, const PackedWeight& packed, const Matrix& in) {
  const LayerDesc& layer = packed.choice.layer;
  Device device(backend);
  const Tensor out = device.output(in.rows, layer.outputs, DType::f32);
  device->linear({{.values = device.input(in, layer.dtype)}, &packed, out});
  return device.read(out);
}

void expect_products(Backend& backend, Random& random, const IntegerLayer& layer, const std::vector<int>& counts) {
  const PackedWeight packed = pack(backend, layer);
  if (backend.info().gpu) return;
  for (const int tokens : counts) {
    Matrix in = activations(random, tokens, static_cast<int>(layer.desc.inputs), layer.desc.dtype);
    if (tokens > 4) {
      in[tokens - 2][7] = kNan;
      std::ranges::fill(in[1], 0);
    }
    expect_close(fmt::format("{}, {} tokens", layer.name, tokens), multiply(backend, packed, in), layer.product(in),
                 tolerance(DType::f32));
  }
}

TEST_P(Ops, IntegerLinearReadsEveryPacking) {
  for (const IntegerScheme& scheme : kSchemes) {
    expect_products(backend(), random_, {random_, dtype(), scheme, {40, 8, 24}, 328}, {1, 2, 7, 19});
    expect_products(backend(), random_, {random_, dtype(), scheme, {8}, 8}, {3});
  }
}

TEST_P(Ops, IntegerLinearTakesLongSumsManyTokensAndAnyHeight) {
  for (const IntegerScheme& scheme : {kOrdered, kW8a8}) {
    expect_products(backend(), random_, {random_, dtype(), scheme, {16}, 14336}, {2});
    expect_products(backend(), random_, {random_, dtype(), scheme, {8}, 40}, {1100});
  }
  expect_products(backend(), random_, {random_, dtype(), {Packing::rows, 4, {32, true}}, {23, 9, 35}, 72}, {3});
}

TEST_P(Ops, IntegerGatedLinear) {
  for (const IntegerScheme& scheme : {kOrdered, kW8a8}) {
    const IntegerLayer layer(random_, dtype(), scheme, {48, 48}, 80, true);
    const PackedWeight packed = pack(backend(), layer);
    if (gpu()) continue;
    Device device(backend());
    const Matrix in = activations(random_, 15, 80, dtype());
    const Activation out = device.output(15, 48, dtype(), {});
    device->gated_linear({{.values = device.input(in, dtype())}, &packed, device.output(15, 96, dtype()), out});
    device.expect(layer.name, out, silu_mul(layer.product(in)), 2 * tolerance(dtype()));
  }
}

TEST_P(Ops, IntegerLinearGivesATokenTheSameBitsInAnyBatch) {
  for (const IntegerScheme& scheme : kSchemes) {
    const IntegerLayer layer(random_, dtype(), scheme, {72}, 328);
    const PackedWeight packed = pack(backend(), layer);
    if (gpu()) continue;
    Matrix in = activations(random_, 37, 328, dtype());
    Matrix whole = multiply(backend(), packed, in);
    for (const int tokens : {9, 2, 1}) {
      in.resize(tokens, in.cols);
      whole.resize(tokens, whole.cols);
      expect_close(fmt::format("{}, {} tokens", layer.name, tokens), multiply(backend(), packed, in), whole, 0);
    }
  }
}

TEST_P(Ops, IntegerLinearRefusesAtLoadWhatItCannotRun) {
  const auto expect = [&](const LayerDesc& layer, const char* cause) {
    expect_refusal(backend(), layer, gpu() ? "integer weights" : cause);
  };
  expect({64, 36, dtype(), WeightFormat::int4, {}, false, {32}}, "multiple of 8 inputs");
  expect({64, 96, dtype(), WeightFormat::int4, {}, false, {48}}, "not of 48");
  expect({64, 64, dtype(), WeightFormat::int8, kTokenFormat, false, {64}}, "FP8 weights");
  expect({64, 64, dtype(), WeightFormat::int8, {}, false, {64}, {Int8Input::fixed, 0}}, "the scale 0");
  expect({64, 64, dtype(), WeightFormat::wide, {}, false, {}, {Int8Input::token}}, "integer weights");
}

}  // namespace
}  // namespace quire::test
