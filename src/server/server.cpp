#include "server/server.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/api.h"
#include "server/gate.h"
#include "server/http.h"

namespace quire {
namespace {

// A fault handler that lasts as long as this object.
class FaultWatch {
 public:
  FaultWatch(Frontend& frontend, std::function<void(const std::string&)> handler) : frontend_(frontend) {
    frontend_.on_fault(std::move(handler));
  }
  ~FaultWatch() { frontend_.on_fault(nullptr); }

 private:
  Frontend& frontend_;
};

// In vLLM's words, which people's log filters look for.
void log_interval(const EngineStats& before, const EngineStats& now, double seconds, int blocks) {
  const auto since = [&](int64_t EngineStats::* count) { return static_cast<double>(now.*count - before.*count); };
  const double hits = since(&EngineStats::cached_tokens);
  log::info(
      "Avg prompt throughput: {:.1f} tokens/s, Avg generation throughput: {:.1f} tokens/s, Running: {} reqs, "
      "Waiting: {} reqs, Preemptions: {}, KV cache usage: {:.1f}%, Prefix cache hit rate: {:.1f}%",
      (since(&EngineStats::prompt_tokens) - hits) / seconds, since(&EngineStats::output_tokens) / seconds, now.running,
      now.waiting, now.preemptions - before.preemptions, 100.0 * now.used_blocks / std::max(blocks, 1),
      100 * hits / std::max(since(&EngineStats::prefix_queries), 1.0));
}

// An idle server is silent.
void log_throughput(const std::stop_token& stop, const Engine& engine, std::chrono::milliseconds interval) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  EngineStats before = engine.stats();
  auto start = std::chrono::steady_clock::now();
  while (!stopped.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) {
    const EngineStats now = engine.stats();
    const auto end = std::chrono::steady_clock::now();
    if (now.steps > before.steps || now.running + now.waiting > 0) {
      log_interval(before, now, std::chrono::duration<double>(end - start).count(), engine.capacity().blocks);
    }
    before = now;
    start = end;
  }
}

}  // namespace

Server::Server(ServerConfig config)
    : config_(std::move(config)),
      http_(std::make_unique<HttpServer>(HttpConfig{
          .host = config_.host,
          .port = config_.port,
          .uds = config_.uds,
          .keep_alive_seconds = config_.keep_alive_seconds,
          .access_log = config_.access_log,
          .unlogged_paths = config_.unlogged_paths,
          .tls = config_.tls,
          .limits = config_.limits,
          .screen = [gate = Gate(config_)](HttpRequest& request) { return gate.screen(request); },
      })) {}

Server::~Server() = default;

void Server::run(Frontend& frontend) {
  std::optional<std::string> fault;
  {
    const FaultWatch watch(frontend, [&](const std::string& reason) {
      fault = reason;
      http_->stop();
    });
    std::jthread throughput;
    if (config_.log_stats) {
      throughput = std::jthread(log_throughput, std::cref(frontend.engine()), config_.stats_interval);
    }
    Api api(config_, frontend);
    http_->run([&](const HttpRequest& request, const Api::ReplyPtr& reply) { api.handle(request, reply); },
               {.timeout = std::chrono::seconds(config_.shutdown_timeout_seconds),
                .draining = [&] { api.drain(); },
                .stopping = [&] { frontend.close(); }});
  }
  if (fault) fail("The engine has stopped: {}", *fault);
  log::info("Stopped");
}

}  // namespace quire
