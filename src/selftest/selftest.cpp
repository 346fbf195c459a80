#include "selftest/selftest.h"

#include <chrono>
#include <map>
#include <set>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "selftest/fixture.h"
#include "selftest/matrix.h"
#include "selftest/support_table.h"

namespace quire {
namespace {

using test::say;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

std::unique_ptr<Backend> open(std::optional<KernelTier> tier) {
  return tier == KernelTier::cpu ? cpu::make_backend() : cuda::make_backend({.tier = tier});
}

std::vector<std::unique_ptr<Backend>> open_tiers(const SelftestOptions& options) {
  if (options.tier && options.gpu == (options.tier == KernelTier::cpu)) {
    fail("kernel tier {} does not run on the {}", *options.tier, options.gpu ? "GPU" : "CPU");
  }
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(open(options.gpu ? options.tier : KernelTier::cpu));
  if (!options.tier && backends[0]->info().tier == KernelTier::sm90) backends.push_back(open(KernelTier::sm80));
  return backends;
}

// Prints failures and skips, and nothing for a case that passes.
class Listener : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    name_ = test.name();
    watchdog_.begin(name_);
  }

  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.skipped() && skips_.insert(result.message()).second) {
      say(fmt::format("skipped {}, and any others for the same reason: {}", name_, trimmed(result.message())));
    }
    if (!result.failed()) return;
    // A fault that most cases meet would bury the rest of the output.
    constexpr int kPerCase = 3;
    constexpr int kMost = 60;
    if (++failures_[name_] > kPerCase || ++shown_ > kMost) return;
    const std::string place = result.file_name() ? fmt::format(" (line {})", result.line_number()) : "";
    say(fmt::format("FAILED {}{}: {}", name_, place, trimmed(result.message())));
  }

  void OnTestProgramEnd(const testing::UnitTest&) override {
    std::map<std::string, std::string> targets;
    for (const auto& [name, count] : failures_) {
      const size_t slash = name.find('/');
      targets[name.substr(0, slash)] += " " + name.substr(slash + 1);
    }
    for (const auto& [name, list] : targets) say(fmt::format("  failed {} on{}", name, list));
    watchdog_.begin("");
  }

  static std::string_view trimmed(std::string_view message) {
    if (message.starts_with("Failed\n")) message.remove_prefix(7);
    return message.substr(0, message.find_last_not_of('\n') + 1);
  }

  std::string name_;
  std::set<std::string> skips_;
  std::map<std::string, int> failures_;
  int shown_ = 0;
  test::Watchdog watchdog_;
};

bool run_ops(const std::vector<Backend*>& backends, const std::string& filter) {
  const auto start = Clock::now();
  std::vector<test::Target> targets;
  for (const Backend* backend : backends) {
    const KernelTier tier = backend->info().tier;
    targets.push_back({backend->info().gpu ? fmt::format("cuda_{}", tier) : "cpu", [tier] { return open(tier); }});
  }
  test::choose_targets(targets);
  GTEST_FLAG_SET(filter, "*" + filter + "*");
  testing::InitGoogleTest();

  testing::UnitTest& suite = *testing::UnitTest::GetInstance();
  delete suite.listeners().Release(suite.listeners().default_result_printer());
  Listener listener;
  suite.listeners().Append(&listener);
  const bool passed = suite.Run() == 0;
  suite.listeners().Release(&listener);

  if (suite.test_to_run_count() == 0) fail("no case of the op suite has a name that contains '{}'", filter);
  say(fmt::format("op suite: {} passed, {} failed, {} skipped, in {:.0f} s", suite.successful_test_count(),
                  suite.failed_test_count(), suite.skipped_test_count(), seconds_since(start)));
  return passed;
}

bool run_matrix(const std::vector<Backend*>& backends, bool full, const std::optional<test::SupportTable>& table) {
  const auto start = Clock::now();
  const bool gpu = backends[0]->info().gpu;
  test::AttentionMatrix matrix(backends);
  try {
    matrix.run(full ? test::full_product(gpu) : test::pairwise_cover(gpu), !full);
    if (full) {
      say(fmt::format("the product took {:.0f} s; the long cases follow", seconds_since(start)));
      matrix.run(test::long_trials(gpu), false);
    }
  } catch (const Error&) {
    matrix.print_summary();
    throw;
  }
  matrix.print_summary();
  const test::Tally total = matrix.total();
  say(fmt::format("{} attention matrix: {} passed, {} failed, in {:.0f} s", full ? "full" : "pairwise",
                  total.run - total.failed, total.failed, seconds_since(start)));
  if (table) table->write(matrix.rows());
  return total.failed == 0;
}

bool run_all(const SelftestOptions& options) {
  const bool has_matrix = options.matrix != SelftestOptions::Matrix::none;
  if (!options.ops && !has_matrix) fail("there is nothing to run without the op suite and the matrix");
  if (!options.ops && !options.filter.empty()) fail("a filter applies to the op suite, which is turned off");
  if (!has_matrix && !options.table.empty()) fail("the support table comes from the matrix, which is turned off");
  std::optional<test::SupportTable> table;
  if (!options.table.empty()) table.emplace(options.table);

  const auto owned = open_tiers(options);
  std::vector<Backend*> backends;
  std::string tiers;
  for (const auto& backend : owned) {
    backends.push_back(backend.get());
    tiers += fmt::format("{}{}", tiers.empty() ? "" : " and ", backend->info().tier);
  }
  const std::string subject = fmt::format("{}, kernel tier {}", backends[0]->info().name, tiers);
  say("testing " + subject);

  bool passed = !options.ops || run_ops(backends, options.filter);
  if (!test::responds(*backends[0])) fail("a kernel's fault left the device unusable");
  if (has_matrix) passed &= run_matrix(backends, options.matrix == SelftestOptions::Matrix::full, table);
  say(fmt::format("{}: {}", passed ? "PASSED" : "FAILED", subject));
  return passed;
}

}  // namespace

bool run_selftest(const SelftestOptions& options) {
  try {
    return run_all(options);
  } catch (const Error& error) {
    say(fmt::format("FAILED: {}", error.what()));
    return false;
  }
}

}  // namespace quire
