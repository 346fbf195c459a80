#include "profile/clock_tracer.h"

#include <chrono>
#include <mutex>
#include <utility>

namespace quire::profile {
namespace {

// A CPU does not tell its rates.
constexpr double kThreadBytes = 10e9;
constexpr double kThreadFlops = 100e9;

int64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

class ClockTracer final : public Tracer {
 public:
  explicit ClockTracer(int threads) : threads_(threads) {}

  Rates rates() const override {
    return {threads_ * kThreadBytes, threads_ * kThreadFlops, threads_ * kThreadFlops,
            "a guess from the number of threads, which --profile-rates replaces"};
  }

  void run(FunctionRef<void()> enqueue) override {
    const int64_t start = now();
    enqueue();
    const int64_t end = now();
    const std::lock_guard lock(mutex_);
    spans_.push_back({++last_id_, start, end, "cpu"});
  }

  int64_t last_id() const override { return last_id_; }

  std::vector<Span> take(bool /*all*/) override {
    const std::lock_guard lock(mutex_);
    return std::exchange(spans_, {});
  }

 private:
  int threads_;
  int64_t last_id_ = 0;
  std::mutex mutex_;
  std::vector<Span> spans_;
};

}  // namespace

std::unique_ptr<Tracer> make_clock_tracer(const DeviceInfo& cpu) {
  return std::make_unique<ClockTracer>(cpu.processors);
}

}  // namespace quire::profile
