// Batch-invariant attention: the same tokens in other batches and chunks give the same bits.
#include <algorithm>
#include <map>
#include <vector>

#include "cuda/cuda_backend.h"
#include "selftest/attention_batches.h"
#include "selftest/fixture.h"

namespace quire::test {
namespace {

// A sequence whose first `context` tokens are only stored.
struct Request {
  int context = 0;
  int prompt = 0;
  int length = 0;
};

// How the requests' other tokens are cut into steps.
struct Schedule {
  int seqs = 0;              // the most in a step
  std::vector<int> chunks;   // of prompts, in turn
  int generated_tokens = 1;  // of a sequence in a step
  int padding = 0;
};

using Results = std::map<std::pair<int, int>, std::vector<double>>;  // by row and position

// With `check`, each step is also held to the reference.
Results attend_all(Backend& backend, PagedOptions options, const std::vector<Request>& requests,
                   const Schedule& schedule, bool check) {
  std::vector<int> capacities;
  std::vector<int> done;
  std::vector<Work> context;
  for (const Request& request : requests) {
    if (request.context > 0) context.push_back({static_cast<int>(done.size()), request.context});
    options.prompt_lengths.push_back(request.prompt);
    capacities.push_back(request.length);
    done.push_back(request.context);
  }
  PagedModel model(backend, options, capacities);
  model.store(context);

  const Device device(backend);
  Results results;
  for (size_t turn = 0; done != capacities;) {
    std::vector<Work> work;
    bool has_prompt = false;
    for (int row = 0; row < std::ssize(requests) && std::ssize(work) < schedule.seqs; ++row) {
      const int prompt_left = requests[row].prompt - done[row];
      const int tokens = prompt_left > 0 ? std::min(prompt_left, schedule.chunks[turn++ % schedule.chunks.size()])
                                         : std::min(capacities[row] - done[row], schedule.generated_tokens);
      has_prompt |= prompt_left > 0;
      if (tokens > 0) work.push_back({row, tokens});
    }
    if (schedule.padding > 0) std::ranges::reverse(work);
    auto step = model.make_step(work, schedule.padding, std::max(1, schedule.padding));
    if (has_prompt) step.batch.max_query = std::max(step.batch.max_query, 2);
    model.load(step, work);
    model.enqueue(step);
    if (check) model.expect_results("invariant", step);

    std::vector<Matrix> outs;
    outs.reserve(step.outs.size());
    for (const Activation& out : step.outs) outs.push_back(device.read(out.values));
    int token = 0;
    for (const Work& item : work) {
      for (int i = 0; i < item.tokens; ++i, ++token) {
        std::vector<double>& result = results[{item.row, done[item.row]++}];
        for (const Matrix& out : outs) result.insert(result.end(), out[token].begin(), out[token].end());
      }
    }
  }
  return results;
}

// The first schedule is held to the reference, and the others to its bits.
void expect_same(Backend& backend, const PagedOptions& options, const std::vector<Request>& requests,
                 const std::vector<Schedule>& schedules) {
  const Results want = attend_all(backend, options, requests, schedules[0], true);
  for (size_t i = 1; i < schedules.size(); ++i) {
    const Results got = attend_all(backend, options, requests, schedules[i], false);
    const auto other = std::ranges::mismatch(got, want).in1;
    if (other == got.end()) continue;
    const auto [row, position] = other->first;
    report(fmt::format("schedule {} [{}]: row {} differs first at position {}, with a prompt of {}", i,
                       describe(options.layer, {}), row, position, requests[row].prompt));
  }
}

TEST_P(Ops, AttendS6AnyChunksGiveTheSameBits) {
  const auto invariant = make_invariant();
  const int prompt = gpu() ? 420 : 45;
  const std::vector<Request> requests = {
      {0, prompt, prompt + 9}, {0, 1, 4}, {0, 7, 9}, {2 * prompt, 2 * prompt + 30, 2 * prompt + 33}};
  const std::vector<Schedule> schedules = {
      {4, {prompt}}, {1, {prompt / 3, 1, 8, 37}, 8}, {3, {3, prompt / 2 - 1, 16, 1, 64}, 3, 5}};
  for (const AttentionDesc& desc : layers(backend(), dtype())) {
    PagedOptions options{desc};
    expect_same(invariant ? *invariant : backend(), options, requests, schedules);
    options.layer.window = desc.block_tokens == 16 ? 5 : prompt / 3;
    options.soft_cap = 30;
    options.sinks = 1;
    expect_same(invariant ? *invariant : backend(), options, requests, schedules);
  }
}

// On a GPU: lengths at which the number of splits changes, and past the most splits. Together the tokens are more work
// than it has room for at once.
TEST_P(UntypedOps, AttendS6AnyBatchGivesTheSameBits) {
  const auto invariant = make_invariant();
  std::vector<Request> requests;
  for (const int context : gpu() ? std::vector{764, 1, 25000, 1532, 200, 3000, 9000} : std::vector{200, 1, 60}) {
    requests.push_back({context, context, context + 8});
  }
  const int all = static_cast<int>(requests.size());
  const std::vector<Schedule> schedules = {{all, {}, 8}, {1, {}, 1}, {all, {}, 3, 60}};
  expect_same(invariant ? *invariant : backend(), {layer(dtype(), true, 8, 2, 128, 64)}, requests, schedules);
  requests.resize(2);
  for (const int ratio : {1, 24, 70}) {
    expect_same(invariant ? *invariant : backend(), {layer(dtype(), false, ratio, 1, 64, 16)}, requests, schedules);
  }
}

}  // namespace
}  // namespace quire::test
