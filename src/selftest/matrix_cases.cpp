#include "selftest/matrix_cases.h"

#include <array>
#include <bitset>
#include <utility>

namespace quire::test {
namespace {

// A case is an index along each of these.
enum Axis { kQuery, kCache, kHeadSize, kHeads, kWindow, kSoftCap, kSinks, kBlock, kOutput, kGraph, kAxes };
using Point = std::array<int, kAxes>;

constexpr std::array<std::pair<int, int>, 6> kHeadCounts = {{{32, 8}, {40, 8}, {32, 4}, {64, 8}, {28, 4}, {12, 12}}};
constexpr Point kExtents = {3, 3, kHeadSizes.size(),  kHeadCounts.size(),    2,
                            2, 2, kBlockSizes.size(), kOutputFormats.size(), 2};
constexpr int kLongestAxis = 6;
constexpr int kFp8Query = 2;

// Counts through the axes from `first` up to `end`. False when they are all back at 0.
bool advance(Point& point, int first, int end) {
  for (int axis = end - 1; axis >= first; --axis) {
    if (++point[axis] < kExtents[axis]) return true;
    point[axis] = 0;
  }
  return false;
}

enum class Size : uint8_t { cpu, sanitizer, gpu };

// A prefill chunk that crosses tiles of 128 keys, decodes of one and several tokens, and one that a GPU splits.
std::vector<Shape> batch_of(Size size) {
  if (size == Size::gpu) return {{40, 1}, {171, 139}, {127, 2}, {1300, 1}, {253, 8}, {29, 5}};
  if (size == Size::sanitizer) return {{20, 1}, {119, 18}, {900, 1}, {30, 3}};
  return {{20, 1}, {124, 6}, {90, 2}};
}

Problem mixed_batch(const Point& point, Size size) {
  const int model = point[kQuery] == kFp8Query ? (point[kHeads] / 3 + point[kWindow]) % 2 : point[kQuery];
  const DType dtype = model == 0 ? DType::f16 : DType::bf16;
  const int window = size == Size::gpu && (point[kHeads] + point[kCache]) % 2 == 0 ? 200 : 75;
  return {.layer = {.heads = kHeadCounts[point[kHeads]].first,
                    .kv_heads = kHeadCounts[point[kHeads]].second,
                    .head_size = kHeadSizes[point[kHeadSize]],
                    .dtype = dtype,
                    .cache_dtype = cache_types(dtype)[point[kCache]],
                    .window = point[kWindow] * window,
                    .fp8_queries = point[kQuery] == kFp8Query},
          .soft_cap = point[kSoftCap] == 1 ? 2.5F : 0,
          .sinks = point[kSinks] == 1,
          .shapes = batch_of(size)};
}

// The pairs of values that the cases so far have had.
class Pairs {
 public:
  int gain(const Point& point) const {
    int count = 0;
    each(point, [&](size_t pair) { count += seen_[pair] ? 0 : 1; });
    return count;
  }
  void add(const Point& point) {
    each(point, [&](size_t pair) { seen_[pair] = true; });
  }

 private:
  static constexpr size_t kValues = size_t{kAxes} * kLongestAxis;

  static void each(const Point& point, const auto& visit) {
    for (int a = 0; a < (point[kQuery] == kFp8Query ? kQuery + 1 : kAxes); ++a) {
      for (int b = a + 1; b < kAxes; ++b)
        visit((a * kLongestAxis + point[a]) * kValues + (b * kLongestAxis + point[b]));
    }
  }

  std::bitset<kValues * kValues> seen_;
};

}  // namespace

std::vector<Trial> full_product(bool gpu) {
  std::vector<Variant> variants;
  for (const ActFormat format : kOutputFormats) variants.insert(variants.end(), {{format, false}, {format, true}});
  std::vector<Trial> trials;
  Point point{};
  do {
    const int turn = point[kQuery] + point[kCache] + point[kHeadSize] + point[kHeads] + point[kWindow];
    point[kSoftCap] = turn % 2;
    point[kSinks] = turn / 2 % 2;
    trials.push_back({"mixed batch",
                      mixed_batch(point, gpu ? Size::gpu : Size::cpu),
                      {kBlockSizes.begin(), kBlockSizes.end()},
                      variants});
  } while (advance(point, kQuery, kSoftCap));
  return trials;
}

std::vector<Trial> pairwise_cover(bool gpu) {
  std::vector<Trial> trials;
  Pairs pairs;
  Random random;
  // Each triple takes the values that add the most pairs, in the first round even if that is none.
  for (bool first_round = true, grew = true; std::exchange(grew, false); first_round = false) {
    Point point{};
    do {
      Point best = point;
      std::pair<int, uint64_t> most;  // ties are drawn by lot
      do {
        if (const std::pair score(pairs.gain(point), random.bits()); score > most) {
          most = score;
          best = point;
        }
      } while (advance(point, kHeads, kAxes));
      if (most.first == 0 && !first_round) continue;
      grew = true;
      pairs.add(best);
      trials.push_back({"mixed batch",
                        mixed_batch(best, gpu ? Size::sanitizer : Size::cpu),
                        {kBlockSizes[best[kBlock]]},
                        {{kOutputFormats[best[kOutput]], best[kGraph] == 1}}});
    } while (advance(point, kQuery, kHeads));
  }
  return trials;
}

std::vector<Trial> long_trials(bool gpu) {
  constexpr int kContext = 128 * 1024;
  std::vector<Trial> trials;
  Point point{};
  int turn = 0;
  do {
    const auto add = [&](const char* name, int heads, int kv_heads, Problem problem, int64_t unused_bytes = 0) {
      problem.layer = mixed_batch(point, Size::gpu).layer;
      problem.layer.heads = heads;
      problem.layer.kv_heads = kv_heads;
      problem.layer.head_size = 128;
      trials.push_back({name,
                        problem,
                        {kBlockSizes[turn % 4], kBlockSizes[(turn + 2) % 4]},
                        {{kOutputFormats[0], false}, {kOutputFormats[1 + turn % 3], true}},
                        unused_bytes});
    };
    point[kHeads] = turn % 2 * 3;  // which alternates the model's type under FP8 queries
    add("7,379 tokens in chunks of 2,048", gpu ? 32 : 4, gpu ? 8 : 1,
        {.shapes = {{0, 7379}}, .chunk = 2048, .stride = 149});
    add("pages past 2^32 bytes", 32, 8, {.shapes = {{130, 40}, {40, 4}, {700, 1}}}, int64_t{1} << 32);
    add("prefill at 128k", 4, 1, {.shapes = {{kContext - 130, 130}}, .stride = 11});
    add("decode at 128k", 4, 1, {.shapes = {{kContext - 1 - turn % 4, 1 + turn % 4}, {50, 1}}});
    ++turn;
  } while (advance(point, kQuery, kHeadSize));
  return trials;
}

}  // namespace quire::test
