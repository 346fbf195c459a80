#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "selftest/fixture.h"
#include "selftest/linear_layer.h"

// Matrix products.
namespace quire::test {
namespace {

// The usual pairings, for shapes whose reference is slow. Between them and the tiers, they reach every FP8 kernel.
constexpr Scheme kTensorWise = {WeightFormat::fp8_tensor, kStaticFormat, DType::e4m3};
constexpr Scheme kRowWise = {WeightFormat::fp8_channel, kTokenFormat, DType::e4m3};
constexpr Scheme kBlockWise = {WeightFormat::fp8_block, kGroupFormat, DType::e4m3};
constexpr Scheme kWeightsAlone = {WeightFormat::fp8_channel, {}, DType::e4m3};

Matrix last_rows(const Matrix& matrix, int rows) {
  Matrix last(rows, matrix.cols);
  std::copy(matrix.values.end() - rows * matrix.cols, matrix.values.end(), last.values.begin());
  return last;
}

void expect_products(Backend& backend, Random& random, DType dtype, const std::vector<Scheme>& schemes,
                     const std::vector<LayerShape>& shapes) {
  for (const Scheme& scheme : schemes) {
    for (const LayerShape& shape : shapes) {
      const LinearLayer layer(backend, random, dtype, scheme, shape);
      for (const int tokens : shape.token_counts) {
        Device device(backend);
        const auto [in, want] = layer.example(device, random, tokens);
        const Tensor out = device.output(tokens, want.cols, dtype);
        device->linear({in, &layer.packed, out});
        device.expect(fmt::format("{}, {} tokens", layer.name, tokens), {.values = out}, want, layer.allowed);
      }
    }
  }
}

std::vector<Scheme> only_e4m3(std::vector<Scheme> schemes) {
  std::erase_if(schemes, [](const Scheme& scheme) { return scheme.stored != DType::e4m3; });
  return schemes;
}

TEST_P(Ops, LinearF5EachPartKeepsItsScale) {
  expect_products(backend(), random_, dtype(), all_schemes(),
                  {{{16}, 16, false, {1, 3}},
                   {{80, 16, 48}, 144, true, {1, 2, 7, 33}},
                   {{48}, 1040, true, {1, 5}},
                   {{32, 16}, 80, false, {4, 131}},
                   {{192, 144}, 272, false, {3}}});
}

TEST_P(Ops, LinearOnBothSidesOfEachTileSize) {
  LayerShape shape = {{144, 16}, 144, true, {8, 9, 17}};
  if (gpu()) shape = {{576, 192, 192}, 576, false, {1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129}};
  expect_products(backend(), random_, dtype(), distinct_schemes(backend(), dtype()), {shape});
}

// The GPU's larger tiles are chosen only when there are enough to fill it.
TEST_P(Ops, LinearOverManyTiles) {
  std::vector<LayerShape> shapes = {{{272}, 16, true, {261}}};
  if (gpu()) shapes = {{{912, 192, 192}, 400, true, {520, 1030, 2101}}, {{9008, 9008}, 144, false, {2, 33}}};
  expect_products(backend(), random_, dtype(), {kRowWise, kBlockWise}, shapes);
  if (backend().info().tier != KernelTier::sm90 || dtype() != DType::bf16) return;
  // Hopper's block-scaled kernel splits large tiles too: those of a last wave that is far from full.
  expect_products(backend(), random_, dtype(), {kBlockWise},
                  {{{528}, 8208, true, {260}}, {{1040}, 8208, false, {1030}}, {{2064}, 2064, true, {2101}}});
}

// GPU kernels share a long sum among blocks, and FP8 tensor cores lose bits in it.
TEST_P(Ops, LinearKeepsItsPrecisionInLongSums) {
  std::vector<LayerShape> shapes = {{{16}, 14336, false, {2}}};
  if (gpu()) shapes = {{{144}, 14336, false, {1, 13, 70}}, {{528}, 4112, true, {3, 31, 64, 260}}};
  expect_products(backend(), random_, dtype(), {kTensorWise, kRowWise, kBlockWise}, shapes);
}

// Each token picks one column, so every weight is compared alone.
TEST_P(Ops, LinearReadsEveryFiniteCode) {
  constexpr int kOutputs = 256;
  constexpr int kInputs = 80;
  Matrix picks(kInputs, kInputs);
  for (int i = 0; i < kInputs; ++i) picks[i][i] = 3;
  for (const Scheme& scheme : only_e4m3(distinct_schemes(backend(), dtype()))) {
    const LinearLayer layer(backend(), random_, dtype(), scheme,
                            {.parts = {kOutputs}, .inputs = kInputs, .codes = LayerShape::every_finite});
    Device device(backend());
    const auto [in, want] = layer.example(device, picks);
    const Tensor out = device.output(kInputs, kOutputs, dtype());
    device->linear({in, &layer.packed, out});
    device.expect(layer.name, {.values = out}, want, layer.allowed, 1);
  }
}

TEST_P(Ops, LinearKeepsANanWeight) {
  expect_products(backend(), random_, dtype(), only_e4m3(distinct_schemes(backend(), dtype())),
                  {{.parts = {48}, .inputs = 144, .token_counts = {3}, .codes = LayerShape::some_nan}});
}

TEST_P(Ops, LinearTakesPartsOfAnyHeight) {
  const LayerShape shape = {{23, 9, 16}, 144, true, {3}};
  for (const Scheme& scheme : distinct_schemes(backend(), dtype())) {
    try {
      expect_products(backend(), random_, dtype(), {scheme}, {shape});
    } catch (const Error& error) {
      EXPECT_EQ(scheme.weights, WeightFormat::fp8_block) << error.what();
      EXPECT_NE(std::string(error.what()).find("23"), std::string::npos) << error.what();
    }
  }
}

TEST_P(Ops, LinearGivesFloat32LogitsForAnyVocabulary) {
  for (const int vocabulary : {50, 256, 1003}) {
    const LinearLayer layer(backend(), random_, dtype(), {}, {{vocabulary}, 192});
    for (const int tokens : {1, 3, 19}) {
      Device device(backend());
      const auto [in, want] = layer.example(device, random_, tokens);
      const Tensor out = device.output(tokens, vocabulary, DType::f32);
      device->linear({in, &layer.packed, out});
      device.expect(fmt::format("{}, {} tokens", layer.name, tokens), {.values = out}, want, tolerance(DType::f32));
    }
  }
}

// No row but the first is aligned, and there are tokens enough for cuBLASLt to take them.
TEST_P(UntypedOps, LinearGivesTheLogitsOfGpt2sVocabulary) {
  constexpr int kVocabulary = 50257;
  const LinearLayer layer(backend(), random_, DType::f16, {}, {{kVocabulary}, gpu() ? 128 : 16});
  for (const int tokens : {2, gpu() ? 260 : 3}) {
    Device device(backend());
    const auto [in, want] = layer.example(device, random_, tokens);
    const Tensor out = device.output(tokens, kVocabulary, DType::f32);
    device->linear({in, &layer.packed, out});
    device.expect(fmt::format("{}, {} tokens", layer.name, tokens), {.values = out}, want, tolerance(DType::f32));
  }
}

TEST_P(Ops, GatedLinear) {
  std::vector<LayerShape> shapes = {{{48, 48}, 80, true, {1, 21}, true}, {{144, 144}, 64, false, {6}, true}};
  if (gpu()) shapes.push_back({{528, 528}, 320, false, {1, 67, 300}, true});
  for (const Scheme& scheme : distinct_schemes(backend(), dtype())) {
    for (const LayerShape& shape : shapes) {
      const LinearLayer layer(backend(), random_, dtype(), scheme, shape);
      for (const int tokens : shape.token_counts) {
        Device device(backend());
        const auto [in, product] = layer.example(device, random_, tokens);
        const Matrix want = silu_mul(product);
        for (const ActFormat format : {ActFormat{}, kStaticFormat, kTokenFormat, kGroupFormat}) {
          const Activation out = device.output(tokens, want.cols, dtype(), format);
          device->gated_linear({in, &layer.packed, device.output(tokens, product.cols, dtype()), out});
          // The gate and its multiplier may each be rounded on the way.
          device.expect(fmt::format("{}, {} tokens to {}", layer.name, tokens, describe(format)), out, want,
                        2 * layer.allowed);
        }
      }
    }
  }
}

// Hopper's dense kernel picks among tiles and clusters by the shape. In batch-invariant mode it takes every size.
TEST_P(Ops, LinearS6GivesATokenTheSameBitsInAnyBatch) {
  const auto invariant = make_invariant();
  Backend& chosen = invariant ? *invariant : backend();
  if (chosen.info().tier == KernelTier::sm80) {
    EXPECT_THROW(chosen.select(LayerDesc{64, 64, dtype()}), Error);
    return;
  }
  std::vector<LayerShape> shapes = {{{48, 48}, 144, true, {37, 1, 2, 9}, true}};
  if (gpu()) {
    const std::vector counts{1100, 1, 8, 9, 40, 64, 65, 128, 200, 256, 512, 700};
    shapes = {{{4112}, 528, true, counts}, {{7184, 7184}, 256, false, counts, true}, {{272}, 8320, false, counts}};
  }
  for (const Scheme& scheme : {Scheme{}, kTensorWise, kRowWise, kBlockWise, kWeightsAlone}) {
    for (const LayerShape& shape : shapes) {
      const LinearLayer layer(chosen, random_, dtype(), scheme, shape);
      const int64_t outputs = layer.packed.choice.layer.outputs;
      const Matrix all = activations(random_, shape.token_counts.front(), shape.inputs, dtype());
      Matrix whole;
      for (const int tokens : shape.token_counts) {
        Device device(chosen);
        Matrix last = last_rows(all, tokens);
        const Activation in = device.input(last, dtype(), layer.packed.choice.input);
        Activation out{.values = device.output(tokens, outputs, dtype())};
        if (shape.gated) {
          const Tensor scratch = std::exchange(out.values, device.output(tokens, outputs / 2, dtype()));
          device->gated_linear({in, &layer.packed, scratch, out});
        } else {
          device->linear({in, &layer.packed, out.values});
        }
        if (tokens == all.rows) whole = device.read(out.values);
        device.expect(fmt::format("{}, {} tokens", layer.name, tokens), out, last_rows(whole, tokens), 0);
      }
      // That anchors them all.
      Device device(chosen);
      const Matrix product = layer.example(device, last_rows(all, 9)).second;
      expect_close(layer.name, last_rows(whole, 9), shape.gated ? silu_mul(product) : product,
                   (shape.gated ? 2 : 1) * layer.allowed);
    }
  }
}

TEST_P(Ops, LinearReplaysFromAGraphWithTheSameBits) {
  for (const Scheme& scheme : distinct_schemes(backend(), dtype())) {
    const LinearLayer layer(backend(), random_, dtype(), scheme, {{64, 32}, gpu() ? 2064 : 128, true});
    Device device(backend());
    const auto example = layer.example(device, random_, 3);
    const Tensor out = device.output(3, 96, dtype());
    const Graph graph = device->capture([&] { device->linear({example.first, &layer.packed, out}); });
    device.expect(layer.name + ", before any replay", {.values = out}, Matrix(3, 96, kNan), 0);
    graph();
    device.expect(layer.name, {.values = out}, example.second, layer.allowed);
    const Matrix first = device.read(out);
    for (int replay = 0; replay < 3; ++replay) {
      device.poison(out);
      graph();
      device.expect(layer.name + ", replayed", {.values = out}, first, 0);
    }
  }
}

TEST_P(Ops, LinearChoiceTellsItsInputAndItsBytes) {
  bool bias = false;
  for (const Scheme& scheme : all_schemes()) {
    bias = !bias;
    const int64_t before = backend().memory().allocated;
    const LinearLayer layer(backend(), random_, dtype(), scheme, {{64, 32}, 528, bias});
    const int64_t allocated = backend().memory().allocated - before;
    const Choice& choice = layer.packed.choice;
    // A LayerDesc does not tell of a bias, so a back end may count one or not.
    EXPECT_LE(allocated - layer.packed.bias.bytes(), choice.bytes) << layer.name;
    EXPECT_GE(allocated, choice.bytes - choice.bytes / 50) << layer.name;

    const ActFormat::Kind asked = scheme.input.kind;
    const ActFormat::Kind taken = choice.input.kind;
    EXPECT_TRUE(taken == asked || taken == ActFormat::wide ||
                (taken == ActFormat::fp8_group && asked != ActFormat::wide))
        << layer.name << " takes " << describe(choice.input);
  }
}

TEST_P(Ops, LinearRefusesAtLoadWhatItCannotRun) {
  EXPECT_THROW(backend().select(LayerDesc{64, 35, dtype()}), Error);
  EXPECT_THROW(backend().select(LayerDesc{64, 64, dtype(), WeightFormat::wide, kTokenFormat}), Error);
  if (!gpu()) return;
  EXPECT_THROW(backend().select(LayerDesc{64, 64, DType::f32}), Error);
  EXPECT_THROW(backend().select(LayerDesc{64, 40, dtype(), WeightFormat::fp8_channel, kTokenFormat}), Error);
  EXPECT_THROW(backend().select(LayerDesc{40, 64, dtype(), WeightFormat::fp8_block, kGroupFormat}), Error);
}

}  // namespace
}  // namespace quire::test
