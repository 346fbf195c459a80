#include "selftest/matrix.h"

#include <algorithm>
#include <deque>

#include "base/error.h"
#include "selftest/device.h"

namespace quire::test {
namespace {

constexpr size_t kFullReports = 12;   // kinds of failure that are shown with all their sequences
constexpr size_t kBriefReports = 36;  // and with the first alone

std::string query_name(const AttentionDesc& layer) {
  return layer.fp8_queries ? "FP8" : layer.dtype == DType::f16 ? "FP16" : "BF16";
}

std::string cache_name(const AttentionDesc& layer) {
  return !is_fp8(layer.cache_dtype) ? "16-bit" : layer.cache_dtype == DType::e4m3 ? "E4M3" : "E5M2";
}

double allowed_error(const AttentionDesc& layer, ActFormat output) {
  return layer.fp8_queries || output.kind != ActFormat::wide ? 0.05 : 0.01;
}

}  // namespace

void AttentionMatrix::run(std::span<const Trial> trials, bool exact) {
  std::deque<AttentionRig> rigs;
  for (Backend* backend : backends_) rigs.emplace_back(*backend, exact);
  for (const Trial& trial : trials) {
    watchdog_.begin("the reference for " + trial.name);
    data_.make(trial.problem);
    for (size_t i = 0; i < backends_.size(); ++i) {
      // A rig of its own gives a large pool back at once.
      AttentionRig own(*backends_[i], true);
      const bool fits = trial.unused_bytes == 0 || has_room(*backends_[i], trial.unused_bytes);
      bool loaded = false;
      AttentionDesc layer = trial.problem.layer;
      for (const int block_size : trial.block_sizes) {
        layer.block_tokens = block_size;
        if (fits) {
          run_blocks(*backends_[i], trial.unused_bytes > 0 ? own : rigs[i], trial, layer, loaded);
        } else {
          row_of(*backends_[i], layer).skipped += static_cast<int>(trial.variants.size());
        }
      }
    }
  }
}

void AttentionMatrix::run_blocks(Backend& backend, AttentionRig& rig, const Trial& trial, const AttentionDesc& layer,
                                 bool& loaded) {
  AttentionChoice choice;
  try {
    choice = backend.select(layer);
    if (choice.layer != layer) fail("select changed the layer to {}", describe(choice.layer, {}));
  } catch (const Error& error) {
    SupportRow& row = row_of(backend, layer);
    row.refusal = error.what();
    for (const Variant& variant : trial.variants) {
      record({backend, trial, layer, variant}, {.failure = "\n  refused: " + row.refusal});
    }
    return;
  }

  std::vector<Case> cases;
  std::vector<Output> outputs;
  std::vector<double> allowed;
  bool placed = false;
  for (const Variant& variant : trial.variants) {
    const Case one{backend, trial, layer, variant};
    watchdog_.begin(name_of(one));
    try {
      if (!loaded) rig.load(data_);
      loaded = true;
      if (!placed) rig.place(choice, trial.unused_bytes);
      placed = true;
      outputs.push_back(rig.run(variant.output, variant.graph));
      cases.push_back(one);
      allowed.push_back(allowed_error(layer, variant.output));
    } catch (const Error& error) {
      record(one, {.failure = fmt::format("\n  {}", error.what())});
      if (!responds(backend)) fail("the device was left unusable by {}: {}", name_of(one), error.what());
    }
  }
  const std::vector<Verdict> verdicts = data_.judge(outputs, allowed);
  for (size_t i = 0; i < cases.size(); ++i) record(cases[i], verdicts[i]);
}

SupportRow& AttentionMatrix::row_of(const Backend& backend, const AttentionDesc& layer) {
  SupportRow& row = rows_[{std::string(format_as(backend.info().tier)), query_name(layer), cache_name(layer)}];
  row.device = backend.info().name;
  return row;
}

std::string AttentionMatrix::name_of(const Case& one) const {
  return fmt::format("{} {} [{}] {} output, {}", one.backend.info().tier, one.trial.name,
                     describe(one.layer, data_.scoring()), describe(one.variant.output),
                     one.variant.graph ? "graph" : "eager");
}

void AttentionMatrix::record(const Case& one, const Verdict& verdict) {
  const AttentionDesc& layer = one.layer;
  const bool failed = !verdict.failure.empty();
  const auto count = [&](Tally& tally) {
    ++tally.run;
    tally.failed += failed ? 1 : 0;
  };
  SupportRow& row = row_of(one.backend, layer);
  count(row.cases);
  count(row.head_sizes[layer.head_size]);
  count(row.block_sizes[layer.block_tokens]);
  double& worst = one.variant.output.kind == ActFormat::wide ? row.wide_error : row.fp8_error;
  worst = std::max(worst, verdict.error);

  const std::string tier(format_as(one.backend.info().tier));
  for (const std::string& trait :
       {fmt::format("batch {}", one.trial.name), fmt::format("model {}", layer.dtype),
        fmt::format("head size {}", layer.head_size), fmt::format("heads {}/{}", layer.heads, layer.kv_heads),
        fmt::format("blocks of {}", layer.block_tokens), fmt::format("window {}", layer.window),
        fmt::format("soft cap {}", one.trial.problem.soft_cap), fmt::format("sinks {}", one.trial.problem.sinks),
        fmt::format("output {}", describe(one.variant.output)), fmt::format("graph {}", one.variant.graph)}) {
    count(traits_[tier][trait]);
  }
  if (!failed) return;

  // The two 16-bit types share their kernels' code, and so their faults.
  const std::string kind =
      fmt::format("{} {} {} {} {}", tier, one.trial.name, layer.fp8_queries, cache_name(layer), layer.head_size);
  if (!failure_kinds_.insert(kind).second || failure_kinds_.size() > kBriefReports) return;
  const size_t end = failure_kinds_.size() > kFullReports ? verdict.failure.find('\n', 1) : std::string::npos;
  say(fmt::format("FAILED {}{}", name_of(one), verdict.failure.substr(0, end)));
}

Tally AttentionMatrix::total() const {
  Tally sum;
  for (const auto& [key, row] : rows_) {
    sum.run += row.cases.run;
    sum.failed += row.cases.failed;
  }
  return sum;
}

void AttentionMatrix::print_summary() const {
  for (const auto& [key, row] : rows_) {
    std::string line = fmt::format("  {:4} {:4} queries, {:6} cache:", get<0>(key), get<1>(key), get<2>(key));
    if (row.cases.run > 0) {
      line += fmt::format(" {} of {} passed, worst error {:.2f}% wide and {:.2f}% FP8",
                          row.cases.run - row.cases.failed, row.cases.run, 100 * row.wide_error, 100 * row.fp8_error);
    }
    for (const auto& [size, tally] : row.head_sizes) {
      if (tally.failed > 0) line += fmt::format("; {} failed at head size {}", tally.failed, size);
    }
    if (row.skipped > 0) line += fmt::format(" ({} skipped: too little free memory)", row.skipped);
    say(line);
  }
  for (const auto& [tier, traits] : traits_) {
    if (std::ranges::none_of(traits, [](const auto& entry) { return entry.second.failed > 0; })) continue;
    std::string line = fmt::format("  {} failures by value:", tier);
    for (const auto& [trait, tally] : traits) line += fmt::format(" {}: {}/{};", trait, tally.failed, tally.run);
    say(line);
  }
}

}  // namespace quire::test
