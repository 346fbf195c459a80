// Sequences whose block tables start alike, which a GPU reads once for them all.
#include <algorithm>
#include <vector>

#include "cuda/cuda_backend.h"
#include "selftest/attention_batches.h"
#include "selftest/fixture.h"

namespace quire::test {
namespace {

// A row's context: `shared` tokens in the blocks of an earlier row, then its own. Then the step's tokens.
struct History {
  int from = 0;
  int shared = 0;
  int own = 0;
  int query = 1;
};

constexpr int kRoom = 12;  // for later steps

std::vector<int> capacities(const std::vector<History>& rows) {
  std::vector<int> result;
  result.reserve(rows.size());
  for (const History& row : rows) result.push_back(row.shared + row.own + row.query + kRoom);
  return result;
}

void fill(PagedModel& model, int block_tokens, const std::vector<History>& rows) {
  for (int row = 0; row < std::ssize(rows); ++row) {
    if (rows[row].shared > 0) model.share(row, rows[row].from, rows[row].shared / block_tokens);
    if (rows[row].own > 0) model.store({{row, rows[row].own}});
  }
}

// One step of all rows in a random order, with padding.
void run_all(Backend& backend, const std::string& what, const PagedOptions& options, const std::vector<History>& rows) {
  PagedModel model(backend, options, capacities(rows));
  fill(model, options.layer.block_tokens, rows);
  std::vector<Work> work;
  for (const int row : Random().permutation(static_cast<int>(rows.size()))) work.push_back({row, rows[row].query});
  model.run(what, work, 3, 3);
}

// For a GPU, a second back end that shares keys in batches as small as these.
std::unique_ptr<Backend> make_sharing(const Backend& backend) {
  return backend.info().gpu ? cuda::make_backend({.tier = backend.info().tier, .always_share = true}) : nullptr;
}

TEST_P(Ops, AttendA4GroupsAmongOtherWork) {
  const auto sharing = make_sharing(backend());
  const int unit = gpu() ? 256 : 32;
  std::vector<History> rows = {{.own = 6 * unit + 5}, {.own = 2 * unit + 70}, {.own = 3 * unit}, {.own = 9}};
  // Nested prefixes of the first row, and own parts from nothing to long enough to be split.
  for (int i = 0; i < (gpu() ? 23 : 6); ++i) rows.push_back({0, (i % 3 == 0 ? 2 : 6) * unit, i * i * 37 % 150});
  rows.push_back({0, 6 * unit, 7 * unit});
  rows.push_back({0, unit, 1});
  for (int i = 0; i < 3; ++i) rows.push_back({1, 2 * unit, i});
  // A chunk and drafts on the same blocks, and a branch of a branch.
  rows.insert(rows.end(), {{0, 6 * unit, 3, 20}, {0, 6 * unit, 0, 4}, {0, 2 * unit, 2 * unit}});
  const int branch = static_cast<int>(rows.size()) - 1;
  rows.insert(rows.end(), {{branch, 4 * unit, 8}, {branch, 3 * unit, 0}});
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    run_all(sharing ? *sharing : backend(), "groups", {desc}, rows);
  }
}

TEST_P(Ops, AttendA4AnyHeadRatioAndScoring) {
  const auto sharing = make_sharing(backend());
  const int prefix = gpu() ? 1024 : 32;
  const std::vector<AttentionDesc> all = layers(backend(), dtype());
  size_t turn = 0;
  for (const int ratio : {1, 3, 7, 16, 32, 64}) {
    PagedOptions options{.layer = all[turn++ % all.size()], .soft_cap = ratio == 7 ? 3.0F : 0, .sinks = 6};
    options.layer.kv_heads = ratio < 16 ? 2 : 1;
    options.layer.heads = ratio * options.layer.kv_heads;
    std::vector<History> rows = {{.own = prefix}};
    for (int i = 0; i < (gpu() ? 64 / ratio + 3 : 2); ++i) rows.push_back({0, prefix, i * 11 % 40});
    run_all(sharing ? *sharing : backend(), "full tiles", options, rows);
    if (ratio != 3) continue;
    options.layer.window = prefix / 2;
    for (History& row : std::span(rows).subspan(1)) row.own = 0;  // so that all leave the same blocks behind
    run_all(sharing ? *sharing : backend(), "window", options, rows);
  }
}

// Eight sequences share a prefix beside seven that do not, and then seven of the eight end. One graph runs each step.
TEST_P(Ops, AttendA4MembersComeAndGo) {
  const auto sharing = make_sharing(backend());
  Backend& device = sharing ? *sharing : backend();
  const int prefix = gpu() ? 768 : 32;
  std::vector<History> rows = {{.own = prefix + 3}};
  for (int row = 1; row < 15; ++row)
    rows.push_back(row < 8 ? History{0, prefix, 9 * row} : History{.own = prefix + row});
  const std::vector<std::vector<int>> batches = {{8, 0, 9, 1, 10, 2, 11, 3, 12, 4, 13, 5, 14, 6, 7},
                                                 {8, 9, 10, 3, 11, 12, 13, 14},
                                                 {7, 14, 2},
                                                 {5},
                                                 {0, 1, 2, 3, 4, 5, 6, 7}};
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    PagedModel model(device, {desc}, capacities(rows));
    fill(model, desc.block_tokens, rows);
    const auto step = model.make_step(std::vector<Work>(16, {.tokens = 1}));
    const Graph graph = device.capture([&] { model.enqueue(step); });
    for (const std::vector<int>& batch : batches) {
      std::vector<Work> work;
      work.reserve(batch.size());
      // The last batch has a member whose own values are NaN, which must not reach the others.
      for (const int row : batch) work.push_back({row, 1, row == 4 && &batch == &batches.back()});
      model.load(step, work);
      graph();
      model.expect_results("replay", step);
    }
  }
}

// Enough for a GPU to share keys by its own choice, and to give each of its blocks several items.
TEST_P(UntypedOps, AttendA4ManyRequestsWithOnePrefix) {
  const int prefix = gpu() ? 1024 : 64;
  std::vector<History> rows = {{.own = prefix}};
  for (int row = 1; row < (gpu() ? 131 : 9); ++row) rows.push_back({0, prefix, random_.below(gpu() ? 300 : 20)});
  for (const int head_size : {64, 128})
    run_all(backend(), "one prefix", {layer(dtype(), true, 16, 4, head_size, 64)}, rows);
}

}  // namespace
}  // namespace quire::test
