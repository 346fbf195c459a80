#include "profile/profiler.h"

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <fstream>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "profile/noting_backend.h"
#include "profile/report.h"

namespace quire::profile {
namespace {

constexpr std::chrono::milliseconds kPeriod(100);

void write_file(const std::string& path, std::string_view text) {
  std::ofstream file(path);
  if (!(file << text << std::flush)) fail("cannot write the profile to {}: {}", path, std::strerror(errno));
}

// The thread that runs steps only takes notes. Another sums them.
class Profiler final : public Executor {
 public:
  Profiler(std::string path, const Rates& rates, std::unique_ptr<Backend> backend, std::unique_ptr<Tracer> tracer,
           Load load)
      : path_(std::move(path)),
        device_(backend->info().name),
        notes_{.tracer = std::move(tracer)},
        real_(load(make_noting_backend(std::move(backend), notes_))),
        timeline_(rates),
        summer_([this](const std::stop_token& stop) { keep_summing(stop); }) {}

  ~Profiler() override {
    summer_ = {};
    try {
      sum(true);
      write_file(path_, report(timeline_.summary(), device_, timeline_.rates()));
      write_file(path_ + ".json", trace(timeline_.summary()));
      log::info("Wrote the profile to {0}, and its trace to {0}.json", path_);
    } catch (const Error& error) {
      log::error("{}", error.what());
    }
  }

  const Capacity& capacity() const override { return real_->capacity(); }
  StepResult wait() override { return real_->wait(); }

  void forward(const StepPlan& plan) override {
    step_ = {.after_id = notes_.tracer->last_id(), .work = plan.work};
    notes_.calls = &step_.calls;
    real_->forward(plan);
  }

  void sample(const TokenMasks& masks) override {
    real_->sample(masks);
    notes_.calls = nullptr;
    const std::lock_guard lock(mutex_);
    enqueued_.push_back(std::move(step_));
  }

 private:
  void keep_summing(const std::stop_token& stop) {
    std::mutex unshared;
    std::unique_lock lock(unshared);
    std::condition_variable_any timer;
    while (!timer.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) sum(false);
  }

  void sum(bool last) {
    std::unique_lock lock(mutex_);
    std::vector<Step> steps = std::exchange(enqueued_, {});
    lock.unlock();
    const std::vector<Span> spans = notes_.tracer->take(last);
    if (last || !steps.empty() || !spans.empty()) timeline_.add(std::move(steps), spans, last);
  }

  std::string path_;
  std::string device_;
  Notes notes_;
  std::unique_ptr<Executor> real_;
  Step step_;
  std::mutex mutex_;
  std::vector<Step> enqueued_;
  Timeline timeline_;
  std::jthread summer_;
};

}  // namespace

std::unique_ptr<Executor> load_profiled(const std::string& path, const std::optional<Rates>& rates,
                                        std::unique_ptr<Backend> backend, std::unique_ptr<Tracer> tracer, Load load) {
  write_file(path, "");
  write_file(path + ".json", "");
  const Rates chosen = rates.value_or(tracer->rates());
  return std::make_unique<Profiler>(path, chosen, std::move(backend), std::move(tracer), load);
}

}  // namespace quire::profile
