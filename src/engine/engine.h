#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "step/executor.h"
#include "step/request.h"

namespace quire {

struct EngineConfig {
  bool prefix_caching = true;
  bool chunked_prefill = true;
};

// As of the last step.
struct EngineStats {
  int running = 0;
  int waiting = 0;
  int used_blocks = 0;  // held by sequences; blocks that only the prefix cache remembers are free
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t output_tokens = 0;
};

// Runs the step loop on a thread of its own. Every method may be called from any thread, the sinks included.
class Engine {
 public:
  // The sinks run on the engine's thread, so they must hand their work over and return.
  struct Sinks {
    std::function<void(std::vector<TokenEvent>)> events;  // once a step
    // The executor threw. Every open request has had an error event, and so will every later one.
    std::function<void(const std::string& reason)> fault;
  };

  // `executor` must outlive the engine.
  Engine(Executor& executor, EngineConfig config, Sinks sinks);
  ~Engine();

  const Capacity& capacity() const;

  // Throws RequestError for what could never run: an empty prompt, an id outside the vocabulary, a parameter out of
  // range, or more tokens than the model or the cache holds.
  void check(const Request& request) const;

  // Checks all the requests, then queues all, so that they reach the scheduler together. The caller keeps ids unique.
  void submit(std::vector<Request> requests);

  // Ends a request with no last event; some may still be on their way. An unknown or finished id is ignored.
  void cancel(RequestId id);

  bool healthy() const;
  EngineStats stats() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace quire
