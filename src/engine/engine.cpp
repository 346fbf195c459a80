#include "engine/engine.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "base/log.h"
#include "scheduler/limits.h"
#include "scheduler/scheduler.h"

namespace quire {
namespace {

// Runs `body`, and gives the reason if it throws.
template <class Body>
std::optional<std::string> failure_of(const Body& body) {
  try {
    body();
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception of unknown type";
  }
}

}  // namespace

// Other threads touch only the constants, `healthy_` and what `mutex_` guards. No sink runs under the lock.
class Engine::Loop {
 public:
  Loop(Executor& executor, EngineConfig config, Sinks sinks)
      : executor_(executor),
        capacity_(executor.capacity()),
        config_(config),
        sinks_(std::move(sinks)),
        scheduler_(capacity_, {.prefix_caching = config.prefix_caching, .chunked_prefill = config.chunked_prefill}),
        thread_([this] { run(); }) {}

  ~Loop() {
    post([](Inbox& inbox) { inbox.stop = true; });
    thread_.join();
  }

  const Capacity& capacity() const { return capacity_; }
  bool healthy() const { return healthy_; }
  void check(const Request& request) const { check_request(request, capacity_, config_.chunked_prefill); }

  void submit(std::vector<Request> requests) {
    for (const Request& request : requests) check(request);
    post([&](Inbox& inbox) {
      for (Request& request : requests) inbox.requests.push_back(std::move(request));
    });
  }

  void cancel(RequestId id) {
    post([&](Inbox& inbox) { inbox.cancels.push_back(id); });
  }

  EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

 private:
  struct Inbox {
    std::vector<Request> requests;
    std::vector<RequestId> cancels;
    bool stop = false;
  };

  template <class Change>
  void post(const Change& change) {
    {
      const std::lock_guard lock(mutex_);
      change(inbox_);
    }
    posted_.notify_one();
  }

  Inbox take_inbox(bool sleep) {
    std::unique_lock lock(mutex_);
    if (sleep) posted_.wait(lock, [&] { return inbox_.stop || !inbox_.requests.empty() || !inbox_.cancels.empty(); });
    return std::exchange(inbox_, Inbox{.stop = inbox_.stop});
  }

  void run() {
    if (const auto reason = failure_of([&] { serve(); })) refuse_all(*reason);
  }

  void serve() {
    for (bool idle = false;;) {
      while (scheduler_.in_flight() >= capacity_.depth) commit_oldest();
      // Read last thing before planning, so that whatever came during the wait makes this step.
      Inbox inbox = take_inbox(idle);
      if (inbox.stop) break;
      for (Request& request : inbox.requests) scheduler_.add(std::move(request));
      for (const RequestId id : inbox.cancels) scheduler_.cancel(id);

      const std::optional<StepPlan> plan = scheduler_.plan();
      idle = !plan && scheduler_.in_flight() == 0;
      if (plan) {
        executor_.forward(*plan);
        executor_.sample({});
      }
      update_stats();
      if (!plan && !idle) commit_oldest();
    }
    // Leaves the executor with nothing in flight.
    for (int step = 0; step < scheduler_.in_flight(); ++step) executor_.wait();
  }

  void commit_oldest() {
    std::vector<TokenEvent> events = scheduler_.commit(executor_.wait());
    update_stats();
    if (!events.empty()) sinks_.events(std::move(events));
  }

  void update_stats() {
    const SchedulerCounts& counts = scheduler_.counts();
    const std::lock_guard lock(mutex_);
    stats_ = {.running = scheduler_.running(),
              .waiting = scheduler_.waiting(),
              .used_blocks = scheduler_.used_blocks(),
              .steps = counts.steps,
              .preemptions = counts.preemptions,
              .prompt_tokens = counts.prompt_tokens,
              .cached_tokens = counts.cached_tokens,
              .output_tokens = counts.output_tokens};
  }

  // After a fault the executor is never called again.
  void refuse_all(const std::string& reason) {
    healthy_ = false;
    log::error("The engine stopped: {}", reason);
    {
      const std::lock_guard lock(mutex_);
      stats_.running = stats_.waiting = stats_.used_blocks = 0;
    }
    std::vector<RequestId> ids = scheduler_.open_requests();
    for (bool first = true;; first = false) {
      const Inbox inbox = take_inbox(!first);
      if (inbox.stop) return;
      for (const Request& request : inbox.requests) ids.push_back(request.id);
      std::vector<TokenEvent> events;
      for (const RequestId id : std::exchange(ids, {})) {
        events.push_back({.request = id, .finish = FinishReason::error, .error = "The engine stopped: " + reason});
      }
      if (!events.empty()) call_sink([&] { sinks_.events(std::move(events)); });
      if (first && sinks_.fault) call_sink([&] { sinks_.fault(reason); });
    }
  }

  // A sink that throws may be what stopped the engine.
  template <class Call>
  static void call_sink(const Call& call) {
    if (const auto reason = failure_of(call)) log::error("The engine's fault could not be reported: {}", *reason);
  }

  Executor& executor_;
  const Capacity capacity_;
  const EngineConfig config_;
  const Sinks sinks_;
  Scheduler scheduler_;
  std::atomic<bool> healthy_ = true;

  mutable std::mutex mutex_;
  std::condition_variable posted_;
  Inbox inbox_;
  EngineStats stats_;

  std::thread thread_;  // last, so that it starts on a whole object
};

Engine::Engine(Executor& executor, EngineConfig config, Sinks sinks)
    : loop_(std::make_unique<Loop>(executor, config, std::move(sinks))) {}

Engine::~Engine() = default;

const Capacity& Engine::capacity() const { return loop_->capacity(); }
void Engine::check(const Request& request) const { loop_->check(request); }
void Engine::submit(std::vector<Request> requests) { loop_->submit(std::move(requests)); }
void Engine::cancel(RequestId id) { loop_->cancel(id); }
bool Engine::healthy() const { return loop_->healthy(); }
EngineStats Engine::stats() const { return loop_->stats(); }

}  // namespace quire
