#include "profile/timeline.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>
#include <utility>

namespace quire::profile {
namespace {

std::span<const Span> take_front(std::span<const Span>& spans, size_t count) {
  return std::exchange(spans, spans.subspan(count)).first(count);
}

std::span<const Span> take_through(std::span<const Span>& spans, int64_t id) {
  return take_front(spans, std::ranges::upper_bound(spans, id, {}, &Span::id) - spans.begin());
}

}  // namespace

Cost& Cost::operator+=(const Cost& other) {
  time += other.time;
  gap += other.gap;
  floor += other.floor;
  return *this;
}

// Adds one step's ops to their kind.
class Timeline::StepSum {
 public:
  StepSum(const Rates& rates, const Step& step, KindSum& kind, int64_t start)
      : rates_(rates), step_(step), kind_(kind), end_(start) {}

  // A graph is a chain, so its kernels start in the order of their launches.
  void add(const std::vector<Op>& graph, std::span<const Span> spans) {
    const auto add_launches = [](size_t sum, const Op& op) { return sum + op.launches; };
    if (std::accumulate(graph.begin(), graph.end(), size_t{0}, add_launches) == spans.size()) {
      for (const Op& op : graph) add(op, take_front(spans, op.launches));
    } else {
      // The tracer lost some or saw more, so no kernel's op is known. Each stands for itself.
      for (const Span& span : spans) add(Op{.name = {span.name}}, {&span, 1});
    }
  }

  void add(const Op& op, std::span<const Span> spans) {
    auto sum = std::ranges::find(kind_.ops, op.name, &OpSum::name);
    if (sum == kind_.ops.end()) sum = kind_.ops.insert(sum, {.name = op.name});

    const AttentionWork attention = op.key_bytes > 0 ? attention_for(op.window) : AttentionWork();
    const double bytes = op.bytes + op.key_bytes * attention.keys;
    const double flops = op.flops + op.pair_flops * attention.pairs;
    Cost cost{.floor = 1e9 * std::max(bytes / rates_.bytes, flops / (op.fp8 ? rates_.fp8_flops : rates_.flops))};
    for (const Span& span : spans) {
      const int64_t time = std::max<int64_t>(span.end - end_, 0);
      cost += {.time = static_cast<double>(time), .gap = std::max<double>(span.start - end_, 0)};
      end_ += time;
      OpSum::Kernel& kernel = sum->kernels[span.name];
      ++kernel.count;
      kernel.time += time;
    }
    ++sum->count;
    sum->cost += cost;
    sum->bytes += bytes;
    sum->flops += flops;
    kind_.cost += cost;
    ops.push_back({op.name, cost});
  }

  int64_t end() const { return end_; }

  std::vector<Sample::TimedOp> ops;

 private:
  AttentionWork attention_for(int window) {
    const auto [found, fresh] = attention_.try_emplace(window);
    if (fresh) found->second = attention_work(step_.work, window);
    return found->second;
  }

  const Rates& rates_;
  const Step& step_;
  KindSum& kind_;
  int64_t end_;
  std::map<int, AttentionWork> attention_;
};

void Timeline::add(std::vector<Step> steps, std::span<const Span> spans, bool last) {
  std::ranges::move(steps, std::back_inserter(steps_));
  spans_.insert(spans_.end(), spans.begin(), spans.end());
  std::ranges::sort(spans_, {}, [](const Span& span) { return std::tie(span.id, span.start, span.end); });

  std::span<const Span> rest = spans_;
  const auto ripe = [&] {
    if (last || steps_.size() > kMostPending) return true;
    return steps_.size() > kLag && !rest.empty() && rest.back().id > steps_[kLag].after_id;
  };
  for (; !steps_.empty() && ripe(); steps_.pop_front()) {
    const Step& step = steps_.front();
    // The load's records may come at any time: its thread's last buffer is not handed over until the end.
    loaded_id_ = loaded_id_.value_or(step.after_id);
    take_through(rest, *loaded_id_);
    summary_.late_spans += std::ssize(take_through(rest, step.after_id));
    sum(step, take_through(rest, step.calls.back().last_id));
  }
  spans_.erase(spans_.begin(), spans_.end() - std::ssize(rest));
}

void Timeline::sum(const Step& step, std::span<const Span> spans) {
  if (spans.empty()) {
    ++summary_.lost_steps;
    return;
  }
  const size_t seqs = step.work.size();
  size_t tokens = 0;
  double context = 0;
  for (const Work& work : step.work) {
    tokens += work.tokens;
    context += work.length_bound;
  }
  KindSum& kind = summary_.kinds[{tokens > seqs, std::bit_ceil<unsigned>(seqs), std::bit_ceil<unsigned>(tokens)}];
  ++kind.steps;
  kind.seqs += seqs;
  kind.tokens += tokens;
  kind.context += context;

  const int64_t start = std::max(spans.front().start, end_.value_or(0));
  const int64_t wait = start - end_.value_or(start);
  const double idle = wait > kPause ? 0 : wait;
  summary_.pauses += wait > kPause;
  kind.idle += idle;

  StepSum total(rates_, step, kind, start);
  std::span<const Span> rest = spans;
  for (const Call& call : step.calls) {
    const std::span<const Span> own = take_through(rest, call.last_id);
    call.graph ? total.add(*call.graph, own) : total.add(call.op, own);
  }
  end_ = total.end();

  // Ever more rarely, so that the samples come from the middle of a run of any length.
  if (!std::has_single_bit<uint64_t>(kind.steps)) return;
  if (kind.samples.size() == kSamples) kind.samples.pop_front();
  kind.samples.push_back({start, idle, std::move(total.ops), {spans.begin(), spans.end()}});
}

}  // namespace quire::profile
