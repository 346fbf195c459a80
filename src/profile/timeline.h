#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/tracer.h"
#include "profile/op.h"

// Ties what the device ran to what the host asked for, and sums it by kind of step. Times are in nanoseconds.
namespace quire::profile {

// One op, or one replay of a graph. Its spans have ids above those of the call before.
struct Call {
  int64_t last_id = 0;
  Op op;
  std::shared_ptr<const std::vector<Op>> graph;  // if given, it stands for `op`
};

struct Step {
  int64_t after_id = 0;
  std::vector<Work> work;
  std::vector<Call> calls;
};

struct Kind {
  bool mixed = false;  // some sequence has more than one token
  unsigned seqs = 0;   // both rounded up to a power of two
  unsigned tokens = 0;

  auto operator<=>(const Kind&) const = default;
};

// Kernels overlap, so one's time runs from the end of all before it to its own end. Its gap is the part of that in
// which nothing ran.
struct Cost {
  double time = 0;
  double gap = 0;
  double floor = 0;

  Cost& operator+=(const Cost& other);
};

struct OpSum {
  struct Kernel {
    int64_t count = 0;
    double time = 0;
  };
  OpName name;
  int64_t count = 0;
  Cost cost;
  double bytes = 0;
  double flops = 0;
  std::map<std::string_view, Kernel> kernels;
};

// One step in full.
struct Sample {
  struct TimedOp {
    OpName name;
    Cost cost;
  };
  int64_t start = 0;
  double idle = 0;
  std::vector<TimedOp> ops;  // end to end from `start`
  std::vector<Span> spans;
};

struct KindSum {
  int64_t steps = 0;
  double seqs = 0;
  double tokens = 0;
  double context = 0;  // the sequences' lengths
  double idle = 0;     // before the steps
  Cost cost;
  std::vector<OpSum> ops;  // in order of first use
  std::deque<Sample> samples;
};

struct Summary {
  std::map<Kind, KindSum> kinds;
  int64_t pauses = 0;
  int64_t lost_steps = 0;  // with no span at all
  int64_t late_spans = 0;
};

// Its memory is bounded, however long it runs.
class Timeline {
 public:
  // A longer wait between steps is for want of requests, and does not count as idle time.
  static constexpr int64_t kPause = 50'000'000;
  // Spans may come out of order, so a step is summed only when one has come from this many steps later.
  static constexpr size_t kLag = 64;
  static constexpr size_t kMostPending = 4096;
  static constexpr size_t kSamples = 3;  // of each kind

  explicit Timeline(const Rates& rates) : rates_(rates) {}

  // `last` says that nothing more will come.
  void add(std::vector<Step> steps, std::span<const Span> spans, bool last);

  const Rates& rates() const { return rates_; }
  const Summary& summary() const { return summary_; }

 private:
  class StepSum;

  void sum(const Step& step, std::span<const Span> spans);

  Rates rates_;
  std::deque<Step> steps_;
  std::vector<Span> spans_;
  std::optional<int64_t> loaded_id_;  // the last before the first step
  std::optional<int64_t> end_;        // of all that has been summed
  Summary summary_;
};

}  // namespace quire::profile
