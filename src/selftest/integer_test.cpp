#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "cuda/integer/plan.h"
#include "selftest/fixture.h"
#include "selftest/integer_layer.h"
#include "selftest/linear_layer.h"

// Products with integer weights.
namespace quire::test {
namespace {

namespace integer = cuda::integer;

constexpr IntegerScheme kAwq = {Packing::awq, 4, {128, true, false, DType::f16}};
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

// Between them, both sizes of code with both of a GPU kernel's loops: for one group in a step, and for several.
constexpr IntegerScheme kKernelSchemes[] = {
    kAwq,
    {Packing::gptq, 4, {32, false, false, DType::bf16}},
    {Packing::rows, 8, {0, false, false, DType::f32}},
    {Packing::gptq_v1, 8, {32, true, false, DType::f16}},
};

// Both sizes of code, with and without zero points, in groups of a step or more.
constexpr IntegerScheme kSlimSchemes[] = {
    kAwq,
    {Packing::gptq, 4, {0, false, false, DType::bf16}},
    {Packing::gptq_v1, 8, {128, true, false, DType::f16}},
    {Packing::rows, 8, {0, false, false, DType::f32}},
};

// A matrix of `height` rows, repeated. No height is a multiple of a GPU's strips, so a misplaced one shows.
struct LargeShape {
  int height, repeats, inputs;
  std::vector<int> counts;  // of tokens, the most first
};

// The first has sums too short to cut, the second has too few tiles not to, and the third has both kinds of tile.
const std::vector<LargeShape> kLargeShapes = {{264, 70, 328, {300, 128, 96, 64, 32, 17, 16, 8, 1}},
                                              {136, 38, 8200, {128, 97, 96, 65, 33, 32, 9, 8, 1}},
                                              {136, 376, 4104, {100, 20}}};

// For Hopper's slim tiles, on 132 multiprocessors. The first has tiles of one strip and less than one turn, and the
// others have each height, tiles across two bands, several rounds, rings that wrap, and last turns that are partial.
const std::vector<LargeShape> kSlimShapes = {{72, 1, 64, {64, 9, 3, 1}},
                                             {136, 23, 1344, {50, 40, 17, 16, 8, 5, 2, 1}},
                                             {136, 54, 2176, {12, 7, 1}},
                                             {136, 38, 8256, {7, 4, 1}},
                                             {264, 110, 1152, {8, 1}}};

bool is_widened_on_gpu(const Backend& backend, const LayerDesc& layer) {
  return backend.info().gpu && layer.int8_input.kind == Int8Input::none;
}

// A packed layer, which names its kernel in a failure.
class Packed {
 public:
  Packed(Backend& backend, const IntegerLayer& layer, bool invariant = false)
      : backend_(backend), layer_(layer), invariant_(invariant) {
    const int64_t before = backend.memory().allocated;
    weight = backend.pack(backend.select(layer.desc), layer.parts);
    // A GPU's first layer brings workspaces with it.
    const int64_t own = weight.values.bytes() + weight.scales.bytes() + weight.zeros.bytes() + weight.order.bytes();
    if (is_widened_on_gpu(backend, layer.desc)) {
      EXPECT_EQ(own, weight.choice.bytes) << layer.name;
    } else if (!backend.info().gpu) {
      EXPECT_EQ(backend.memory().allocated - before - weight.bias.bytes(), weight.choice.bytes) << layer.name;
    }
  }

  // Float32 where the kernel can write it, since that hides no wrong code and no change to the order of a sum.
  DType out_type() const { return is_widened_on_gpu(backend_, layer_.desc) ? layer_.desc.dtype : DType::f32; }

  std::string name(int64_t tokens) const {
    std::string path = weight.choice.kernel;
    if (is_widened_on_gpu(backend_, layer_.desc)) {
      const integer::Planner planner(backend_.info().tier, backend_.info().processors, invariant_);
      path += ", " + planner.describe(planner.choose(integer::Layout(layer_.desc), tokens));
    }
    return fmt::format("{}, {} tokens ({})", layer_.name, tokens, path);
  }

  Activation multiply(Device& device, const Matrix& in) const {
    const Tensor out = device.output(in.rows, layer_.desc.outputs, out_type());
    device->linear({{.values = device.input(in, layer_.desc.dtype)}, &weight, out});
    return {.values = out};
  }

  PackedWeight weight;

 private:
  Backend& backend_;
  const IntegerLayer& layer_;
  bool invariant_;
};

Matrix awkward_input(Random& random, int tokens, const LayerDesc& layer) {
  Matrix in = activations(random, tokens, static_cast<int>(layer.inputs), layer.dtype);
  if (tokens > 4) {
    in[tokens - 2][7] = kNan;
    std::ranges::fill(in[1], 0);
  }
  return in;
}

void expect_products(Backend& backend, Random& random, const IntegerLayer& layer, const std::vector<int>& counts) {
  const Packed packed(backend, layer);
  for (const int tokens : counts) {
    Device device(backend);
    const Matrix in = awkward_input(random, tokens, layer.desc);
    device.expect(packed.name(tokens), packed.multiply(device, in), layer.product(in), tolerance(packed.out_type()));
  }
}

void expect_gated(Backend& backend, Random& random, const IntegerLayer& layer, const std::vector<int>& counts,
                  ActFormat format = {}) {
  const Packed packed(backend, layer);
  const DType dtype = layer.desc.dtype;
  for (const int tokens : counts) {
    Device device(backend);
    const Matrix in = activations(random, tokens, static_cast<int>(layer.desc.inputs), dtype);
    const Activation out = device.output(tokens, layer.desc.outputs / 2, dtype, format);
    device->gated_linear(
        {{.values = device.input(in, dtype)}, &packed.weight, device.output(tokens, layer.desc.outputs, dtype), out});
    device.expect(fmt::format("{}, gated to {}", packed.name(tokens), describe(format)), out,
                  silu_mul(layer.product(in)), 2 * tolerance(dtype));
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
    // A GPU rounds the weights for many tokens, and the error of so short a row as 8 would vary too much to bound.
    expect_products(backend(), random_, {random_, dtype(), scheme, {gpu() ? 72 : 8}, 40}, {1100});
  }
  const std::vector heights{23, 9, gpu() ? 40 : 35};
  expect_products(backend(), random_, {random_, dtype(), {Packing::rows, 4, {32, true}}, heights, 72}, {3});
}

void expect_large(Backend& backend, Random& random, DType dtype, const IntegerScheme& scheme, const LargeShape& shape) {
  IntegerLayer layer(random, dtype, scheme, {shape.height}, shape.inputs);
  layer.repeat_parts(shape.repeats);
  const Packed packed(backend, layer);
  Matrix in = activations(random, shape.counts.front(), shape.inputs, dtype);
  in[4][7] = kNan;
  Matrix want = layer.product(in);
  for (const int tokens : shape.counts) {
    Device device(backend);
    in.resize(tokens, in.cols);
    want.resize(tokens, want.cols);
    device.expect(packed.name(tokens), packed.multiply(device, in), want, tolerance(dtype), shape.height);
  }
}

TEST_P(Ops, IntegerLinearOnEveryGpuTile) {
  if (!gpu()) GTEST_SKIP() << "only a GPU has these tiles";
  for (const LargeShape& shape : kLargeShapes) {
    for (const IntegerScheme& scheme : kKernelSchemes) expect_large(backend(), random_, dtype(), scheme, shape);
  }
}

TEST_P(Ops, IntegerLinearOnSlimTiles) {
  if (!gpu()) GTEST_SKIP() << "only a GPU has these tiles";
  for (const LargeShape& shape : kSlimShapes) {
    for (const IntegerScheme& scheme : kSlimSchemes) expect_large(backend(), random_, dtype(), scheme, shape);
  }
}

// A kernel may multiply by whole codes and take the zero points off afterwards. Inputs that are all positive, with a
// few large ones, make the two terms far larger than their difference.
TEST_P(Ops, IntegerLinearKeepsItsAccuracyWhenZeroPointsCancel) {
  if (!gpu()) GTEST_SKIP() << "the CPU rounds the inputs that share a group with a far larger one";
  for (const IntegerScheme& scheme : kSlimSchemes) {
    const IntegerLayer layer(random_, dtype(), scheme, {264}, 2048);
    const Packed packed(backend(), layer);
    Matrix in = activations(random_, 4, 2048, dtype());
    for (auto& value : in.values) value = std::abs(value);
    std::ranges::fill(in[1], 3);
    for (int input = 5; input < in.cols; input += 300) in[2][input] = 2048;
    Device device(backend());
    device.expect(packed.name(in.rows), packed.multiply(device, in), layer.product(in), tolerance(packed.out_type()));
  }
}

TEST_P(Ops, IntegerGatedLinear) {
  for (const IntegerScheme& scheme : {kOrdered, kW8a8}) {
    const IntegerLayer layer(random_, dtype(), scheme, {48, 48}, 80, true);
    expect_gated(backend(), random_, layer, {15});
    expect_gated(backend(), random_, layer, {15}, kTokenFormat);
  }
  if (!gpu()) return;
  // As in Qwen3-32B and SmolLM2-135M.
  IntegerLayer large(random_, dtype(), kAwq, {200, 200}, 5120, true);
  large.repeat_parts(128);
  expect_gated(backend(), random_, large, {1, 6, 64, 250});
  const IntegerLayer small(random_, dtype(), {Packing::gptq_v1, 4, {64, true, true, DType::f16}}, {1536, 1536}, 576,
                           true);
  expect_gated(backend(), random_, small, {1, 150});
}

TEST_P(UntypedOps, IntegerLinearReordersMoreTokensThanItsWorkspaceHolds) {
  if (!gpu()) GTEST_SKIP() << "only a GPU has that workspace";
  expect_products(backend(), random_, {random_, DType::bf16, kOrdered, {72}, 32776}, {900});
}

// On Hopper each kernel starts before the last has ended, and all the products share their workspaces.
TEST_P(Ops, IntegerLinearsFollowEachOtherInAGraph) {
  constexpr int kHeight = 136;
  const int repeats = gpu() ? 32 : 1;
  const int width = kHeight * repeats;
  std::array<IntegerLayer, 2> layers{
      {{random_, dtype(), kAwq, {kHeight}, width}, {random_, dtype(), kOrdered, {kHeight}, width}}};
  for (IntegerLayer& layer : layers) layer.repeat_parts(repeats);
  const std::array<Packed, 2> packed{{{backend(), layers[0]}, {backend(), layers[1]}}};
  const std::vector turns{0, 0, 1, 1, 0};
  for (const int tokens : {3, 40}) {
    Device device(backend());
    std::vector stages{device.input(activations(random_, tokens, width, dtype()), dtype())};
    while (stages.size() <= turns.size()) stages.push_back(device.output(tokens, width, dtype()));
    const Graph graph = device->capture([&] {
      for (size_t i = 0; i < turns.size(); ++i) {
        device->linear({{.values = stages[i]}, &packed.at(turns[i]).weight, stages[i + 1]});
      }
    });
    graph();
    for (size_t i = 1; i < stages.size(); ++i) device.poison(stages[i]);
    graph();
    for (size_t i = 0; i < turns.size(); ++i) {
      device.expect(fmt::format("product {}: {}", i, packed.at(turns[i]).name(tokens)), {.values = stages[i + 1]},
                    layers.at(turns[i]).product(device.read(stages[i])), tolerance(dtype()));
    }
  }
}

TEST_P(Ops, IntegerLinearGivesATokenTheSameBitsInAnyBatch) {
  const auto invariant = make_invariant();
  Backend& chosen = invariant ? *invariant : backend();
  const auto expect = [&](const IntegerLayer& layer, const std::vector<int>& counts) {
    const Packed packed(chosen, layer, true);
    Matrix in = activations(random_, counts.front(), static_cast<int>(layer.desc.inputs), dtype());
    Matrix whole;
    for (const int tokens : counts) {
      Device device(chosen);
      // The last rows, so that a token's place changes too.
      for (Matrix* matrix : {&in, &whole}) {
        if (matrix->rows > tokens)
          std::shift_left(matrix->values.begin(), matrix->values.end(), (matrix->rows - tokens) * matrix->cols);
        matrix->resize(tokens, matrix->cols);
      }
      const Activation out = packed.multiply(device, in);
      const bool first = tokens == counts.front();
      device.expect(packed.name(tokens), out, first ? layer.product(in) : whole,
                    first ? tolerance(packed.out_type()) : 0);
      if (first) whole = device.read(out.values);
    }
  };
  for (const IntegerScheme& scheme : kSchemes) expect({random_, dtype(), scheme, {72}, 328}, {37, 9, 2, 1});
  if (!gpu()) return;
  const LargeShape& shape = kLargeShapes.front();
  for (const IntegerScheme& scheme : kKernelSchemes) {
    IntegerLayer layer(random_, dtype(), scheme, {shape.height}, shape.inputs);
    layer.repeat_parts(shape.repeats);
    expect(layer, shape.counts);
  }
}

TEST_P(Ops, IntegerLinearRefusesAtLoadWhatItCannotRun) {
  const auto expect = [&](const LayerDesc& layer, const char* cause) { expect_refusal(backend(), layer, cause); };
  expect({64, 36, dtype(), WeightFormat::int4, {}, false, {32}}, "multiple of 8 inputs");
  expect({64, 96, dtype(), WeightFormat::int4, {}, false, {48}}, "not of 48");
  expect({64, 64, dtype(), WeightFormat::int8, kTokenFormat, false, {64}}, "FP8 weights");
  expect({64, 64, dtype(), WeightFormat::int8, {}, false, {64}, {Int8Input::fixed, 0}}, "the scale 0");
  expect({64, 64, dtype(), WeightFormat::wide, {}, false, {}, {Int8Input::token}}, "integer weights");
  if (!gpu()) return;
  expect({64, 64, DType::f32, WeightFormat::int4, {}, false, {32}}, "not in float32");
  expect({67, 64, dtype(), WeightFormat::int4, {}, false, {32}}, "multiple of 8 outputs, not 67");
  expect({72, 64, dtype(), WeightFormat::int4, {}, true, {32}}, "multiple of 8 outputs, not 36");
  expect({64, 1 << 19, dtype(), WeightFormat::int4, {}, false, {32, false, true}}, "activation order");
}

integer::Layout layout_of(int outputs, int inputs, int group = 128) {
  return integer::Layout({outputs, inputs, DType::f16, WeightFormat::int4, {}, false, {group}});
}

// Were the planner's model to change, the cases above might pass a kernel by.
TEST(IntegerPlans, TheGpuCasesReachEveryTileWholeAndCut) {
  constexpr int kProcessors = 132;
  for (const KernelTier tier : {KernelTier::sm80, KernelTier::sm90}) {
    const integer::Planner planner(tier, kProcessors, false);
    const integer::Planner invariant(tier, kProcessors, true);
    std::set<int> whole, cut;
    int mixed = 0;
    int crossing = 0;
    for (const LargeShape& shape : kLargeShapes) {
      const integer::Layout layout = layout_of(shape.height * shape.repeats, shape.inputs);
      const integer::Layout grouped = layout_of(layout.outputs, layout.inputs, 32);
      for (const int tokens : shape.counts) {
        if (const integer::Plan plan = planner.choose(grouped, tokens); plan.schedule.whole_tiles > 0)
          whole.insert(plan.tile);
        const integer::Plan plan = planner.choose(layout, tokens);
        const integer::Schedule& schedule = plan.schedule;
        if (schedule.whole_tiles > 0) whole.insert(plan.tile);
        if (&shape == &kLargeShapes.front()) whole.insert(invariant.choose(layout, tokens).tile);
        if (schedule.cut_tiles == 0) continue;
        cut.insert(schedule.width);
        mixed += schedule.whole_tiles > 0 ? 1 : 0;
        crossing += schedule.stride % schedule.quota != 0 ? 1 : 0;
      }
    }
    for (int tile = 0; tile < std::ssize(planner.tiles()); ++tile) {
      EXPECT_TRUE(whole.contains(tile)) << format_as(tier) << ", tile " << tile;
      EXPECT_TRUE(cut.contains(planner.tiles()[tile].width)) << format_as(tier) << ", tile " << tile;
    }
    EXPECT_GT(mixed, 0) << format_as(tier);
    EXPECT_GT(crossing, 0) << format_as(tier);
  }
}

TEST(IntegerPlans, TheGpuCasesReachEverySlimTile) {
  const integer::Planner planner(KernelTier::sm90, 132, false);
  std::set<std::pair<int, int>> tiles;  // widths and heights
  int most_rounds = 0;
  for (const LargeShape& shape : kSlimShapes) {
    for (const int tokens : shape.counts) {
      const integer::SlimSchedule slim =
          planner.choose(layout_of(shape.height * shape.repeats, shape.inputs), tokens).slim;
      ASSERT_TRUE(slim) << shape.inputs << " inputs, " << tokens << " tokens";
      most_rounds = std::max(most_rounds, slim.rounds);
      for (int tile = 0; tile < slim.blocks * slim.rounds; ++tile) {
        tiles.emplace(slim.width, slim.first_strip(0, tile + 1) - slim.first_strip(0, tile));
      }
    }
  }
  EXPECT_EQ(std::ssize(tiles), 2 * integer::SlimSchedule::kMostStrips);
  EXPECT_GT(most_rounds, 1);
}

TEST(IntegerPlans, SlimTilesAreNeitherEmptyNorTooHigh) {
  Random random;
  for (int trial = 0; trial < 2000; ++trial) {
    const integer::SlimSchedule slim(layout_of(8 + 8 * random.below(9000), 128), 1 + random.below(64),
                                     1 + random.below(150));
    ASSERT_LE(slim.height, integer::SlimSchedule::kMostStrips);
    ASSERT_EQ(slim.first_strip(slim.blocks - 1, slim.rounds), slim.strips);
    for (int tile = 0; tile < slim.blocks * slim.rounds; ++tile) {
      const int strips = slim.first_strip(0, tile + 1) - slim.first_strip(0, tile);
      ASSERT_TRUE(strips > 0 && strips <= slim.height);
    }
  }
}

// Blocks are taken in order, so a tile's jobs must follow each other, in its steps and in its slots.
void expect_sound(const integer::Schedule& schedule, int64_t workspace_bytes) {
  const int tiles = schedule.bands * schedule.token_tiles;
  std::vector<int> reached(tiles);
  std::set<int> slots;
  std::set<std::pair<int, int>> corners;
  for (int block = 0; block < schedule.blocks; ++block) {
    for (int number = 0; const integer::Job job = schedule.job(block, number); ++number) {
      ASSERT_EQ(std::exchange(reached.at(job.tile), job.end), job.begin);
      const auto [band, token] = schedule.corner(job.tile);
      ASSERT_TRUE(band < schedule.bands && token < schedule.token_tiles * schedule.width);
      corners.emplace(band, token);
      const int cut = job.tile - schedule.whole_tiles;
      ASSERT_EQ(job.slot == integer::Job::kWhole, cut < 0);
      if (cut < 0) continue;
      ASSERT_TRUE(slots.insert(job.slot).second);
      ASSERT_EQ(job.begin == 0, job.slot == schedule.first_slot(cut));
      ASSERT_TRUE(job.begin == 0 || slots.contains(job.slot - 1));
      ASSERT_EQ(job.end == schedule.steps, job.slot == schedule.last_slot(cut));
      ASSERT_LE((job.slot + 1) * int64_t{sizeof(float)} * schedule.width * integer::kBandRows, workspace_bytes);
    }
  }
  ASSERT_EQ(std::ranges::count(reached, schedule.steps), tiles);
  ASSERT_EQ(std::ssize(corners), tiles);
}

TEST(IntegerPlans, EachStepIsDoneOnce) {
  Random random;
  for (int trial = 0; trial < 2000; ++trial) {
    const integer::Planner planner(trial % 2 == 0 ? KernelTier::sm80 : KernelTier::sm90, 1 + random.below(150), false);
    const integer::Layout layout = layout_of(8 + 8 * random.below(2000), 8 + 8 * random.below(1000));
    const int tile = random.below(static_cast<int>(planner.tiles().size()));
    const int tokens = 1 + random.below(planner.tiles()[tile].width * (1 + random.below(20)));
    const integer::Plan plan = planner.make(layout, tokens, tile, static_cast<integer::Cut>(trial % 3));
    ASSERT_NO_FATAL_FAILURE(expect_sound(plan.schedule, planner.workspace_bytes())) << planner.describe(plan);
  }
}

}  // namespace
}  // namespace quire::test
