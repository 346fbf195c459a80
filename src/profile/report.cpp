#include "profile/report.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace quire::profile {
namespace {

// The least share of the time for a kind to be listed, and to have its ops shown.
constexpr double kListed = 0.002;
constexpr double kCommon = 0.01;
constexpr size_t kAlwaysShown = 3;  // kinds, whatever their share
constexpr size_t kMostKernels = 3;  // listed under an op

struct Ranked {
  std::string name;
  double share;
  const KindSum* sum;
};

std::string bucket(unsigned top) { return top <= 2 ? fmt::to_string(top) : fmt::format("{}-{}", top / 2 + 1, top); }

std::string name_of(const Kind& kind) {
  if (!kind.mixed) return fmt::format("decode, {} seqs", bucket(kind.seqs));
  return fmt::format("mixed, {} seqs, {} tokens", bucket(kind.seqs), bucket(kind.tokens));
}

// Those with at least that share of the time, the largest first.
std::vector<Ranked> rank(const Summary& summary, double least) {
  double total = 0;
  for (const auto& [kind, sum] : summary.kinds) total += sum.cost.time + sum.idle;
  std::vector<Ranked> ranked;
  ranked.reserve(summary.kinds.size());
  for (const auto& [kind, sum] : summary.kinds) {
    ranked.push_back({name_of(kind), (sum.cost.time + sum.idle) / total, &sum});
  }
  std::ranges::stable_sort(ranked, std::greater(), &Ranked::share);
  while (ranked.size() > kAlwaysShown && ranked.back().share < least) ranked.pop_back();
  return ranked;
}

// The columns time, gap, floor and ratio, as means of `count`.
std::string columns(const Cost& cost, double count) {
  const double unit = 1e3 * count;
  return fmt::format("{:10.2f} {:8.2f} {:10.2f} {:>7}", cost.time / unit, cost.gap / unit, cost.floor / unit,
                     cost.floor > 0 ? fmt::format("{:.2f}", cost.time / cost.floor) : "-");
}

std::string heading() { return fmt::format("{:>10} {:>8} {:>10} {:>7}", "time", "gap", "floor", "ratio"); }

std::string kind_table(const Summary& summary) {
  std::string text = fmt::format("\n{:40} {:>6} {:>7} {:>7} {:>7} {:>7} {:>8} {}\n", "kind", "share", "steps", "seqs",
                                 "tokens", "length", "idle", heading());
  for (const auto& [name, share, sum] : rank(summary, kListed)) {
    const auto steps = static_cast<double>(sum->steps);
    text += fmt::format("{:40} {:5.1f}% {:7} {:7.1f} {:7.1f} {:7.0f} {:8.2f} {}\n", name, 100 * share, sum->steps,
                        sum->seqs / steps, sum->tokens / steps, sum->context / sum->seqs, sum->idle / steps / 1e3,
                        columns(sum->cost, steps));
  }
  return text;
}

// If the op launches several.
std::string kernel_lines(const OpSum& op, double steps) {
  std::vector<std::pair<std::string_view, OpSum::Kernel>> kernels(op.kernels.begin(), op.kernels.end());
  int64_t launches = 0;
  for (const auto& [name, kernel] : kernels) launches += kernel.count;
  if (launches <= op.count) return {};
  std::ranges::sort(kernels, std::greater(), [](const auto& entry) { return entry.second.time; });
  kernels.resize(std::min(kernels.size(), kMostKernels));
  std::string text;
  for (const auto& [name, kernel] : kernels) {
    text += fmt::format("  {:38.38} {:6.1f} {:10.2f}\n", name, kernel.count / steps, kernel.time / kernel.count / 1e3);
  }
  return text;
}

std::string op_table(const Ranked& kind) {
  const auto steps = static_cast<double>(kind.sum->steps);
  std::string text = fmt::format("\n{:40} {:>6} {} {:>10} {:>10} {:>7} {:>8}\n", kind.name, "count", heading(), "sum",
                                 "excess", "GB/s", "TFLOP/s");
  for (const OpSum& op : kind.sum->ops) {
    const double time = std::max(op.cost.time, 1.0);
    text += fmt::format("{:40.40} {:6.1f} {} {:10.1f} {:10.1f} {:7.0f} {:8.2f}\n", format_as(op.name), op.count / steps,
                        columns(op.cost, op.count), op.cost.time / steps / 1e3,
                        (op.cost.time - op.cost.floor) / steps / 1e3, op.bytes / time, op.flops / time / 1e3);
    text += kernel_lines(op, steps);
  }
  return text;
}

// One kind's samples, end to end, as a process. Its threads are the steps, the ops, and as many lanes as the kernels
// need.
class TraceProcess {
 public:
  TraceProcess(nlohmann::json& events, int id, std::string_view name) : events_(events), id_(id) {
    label("process_name", 0, name);
    label("thread_name", kSteps, "steps");
    label("thread_name", kOps, "ops");
  }

  void add(const Sample& sample) {
    // Its first kernel may have begun in the step before.
    now_ += std::max<double>(sample.start - sample.spans.front().start, 0);
    if (sample.idle > 0) slice(kSteps, "idle", now_, sample.idle);
    const double start = now_ += sample.idle;
    for (const auto& [name, cost] : sample.ops) {
      slice(kOps, format_as(name), now_, cost.time)["args"] = {{"gap_us", cost.gap / 1e3},
                                                               {"floor_us", cost.floor / 1e3}};
      now_ += cost.time;
    }
    slice(kSteps, "step", start, now_ - start);
    for (const Span& span : sample.spans)
      add_kernel(span.name, start + (span.start - sample.start), span.end - span.start);
  }

 private:
  enum Thread { kSteps = 1, kOps, kFirstLane };

  void add_kernel(std::string_view name, double start, double time) {
    const auto lane = std::ranges::find_if(lane_ends_, [&](double end) { return end <= start; }) - lane_ends_.begin();
    if (lane == std::ssize(lane_ends_)) {
      lane_ends_.emplace_back();
      label("thread_name", kFirstLane + lane, "kernels");
    }
    lane_ends_[lane] = start + time;
    slice(kFirstLane + lane, name, start, time);
  }

  void label(std::string_view what, int64_t thread, std::string_view name) {
    events_.push_back({{"ph", "M"}, {"name", what}, {"pid", id_}, {"tid", thread}, {"args", {{"name", name}}}});
  }

  nlohmann::json& slice(int64_t thread, std::string_view name, double start, double time) {
    events_.push_back(
        {{"ph", "X"}, {"name", name}, {"pid", id_}, {"tid", thread}, {"ts", start / 1e3}, {"dur", time / 1e3}});
    return events_.back();
  }

  nlohmann::json& events_;
  int id_;
  double now_ = 0;
  std::vector<double> lane_ends_;
};

}  // namespace

std::string report(const Summary& summary, std::string_view device, const Rates& rates) {
  int64_t steps = 0;
  for (const auto& [kind, sum] : summary.kinds) steps += sum.steps;
  std::string text = fmt::format(
      "{} steps on the {}, with {} pauses of over {} ms left out. Times are means, in microseconds.\n"
      "Floors are at {:g} GB/s, {:g} TFLOP/s in 16 bits and {:g} in FP8: {}.\n",
      steps, device, summary.pauses, Timeline::kPause / 1'000'000, rates.bytes / 1e9, rates.flops / 1e12,
      rates.fp8_flops / 1e12, rates.source);
  if (summary.lost_steps > 0 || summary.late_spans > 0) {
    text += fmt::format("Warning: {} more steps left no record, and {} kernels' records came too late to count.\n",
                        summary.lost_steps, summary.late_spans);
  }
  text += kind_table(summary);
  for (const Ranked& kind : rank(summary, kCommon)) text += op_table(kind);
  return text;
}

std::string trace(const Summary& summary) {
  nlohmann::json events = nlohmann::json::array();
  int id = 0;
  for (const Ranked& kind : rank(summary, kCommon)) {
    TraceProcess process(events, ++id, kind.name);
    for (const Sample& sample : kind.sum->samples) process.add(sample);
  }
  return nlohmann::json{{"displayTimeUnit", "ns"}, {"traceEvents", std::move(events)}}.dump();
}

}  // namespace quire::profile
