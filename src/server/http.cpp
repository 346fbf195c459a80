#include "server/http.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/signal_set.hpp>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/thread_pool.h"
#include "frontend/task_queue.h"
#include "server/http_connection.h"

namespace quire {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using http::Endpoint;
using http::ErrorCode;

// Parsing this much JSON takes about a millisecond: the longest that a thread's other sockets should wait.
constexpr size_t kLargeBodyBytes = size_t{64} << 10;
constexpr int kBacklog = 65535;      // the kernel cuts it to net.core.somaxconn
constexpr rlim_t kSpareFiles = 256;  // for the process's own files, and for clients that are being turned away
constexpr std::chrono::milliseconds kPollInterval{20};
constexpr std::chrono::seconds kWarningInterval{10};

// The usual soft limit of 1,024 is fewer than the streams of one batch. Returns how many connections fit.
size_t allow_many_sockets() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return SIZE_MAX;
  const rlimit raised{.rlim_cur = limit.rlim_max, .rlim_max = limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  return limit.rlim_cur - std::min(kSpareFiles, limit.rlim_cur / 2);
}

// Serves its connections until the destructor has seen the last one close.
class IoThread {
 public:
  explicit IoThread(http::Shared& shared)
      : loop_{shared}, work_(loop_.io.get_executor()), thread_([this] { loop_.io.run(); }) {}

  ~IoThread() { work_.reset(); }

  asio::io_context& io() { return loop_.io; }

  void adopt(http::Socket socket) {
    asio::post(loop_.io,
               [connection = std::make_shared<http::Connection>(loop_, std::move(socket))] { connection->start(); });
  }

  void wind_down() {
    asio::post(loop_.io, [this] {
      for (http::Connection* connection : std::unordered_set(loop_.connections)) connection->wind_down();
    });
  }

 private:
  http::Loop loop_;
  asio::executor_work_guard<asio::io_context::executor_type> work_;
  std::jthread thread_;
};

}  // namespace

// Runs on the thread that calls `run`, and deals connections out to the I/O threads in turn.
class HttpServer::Acceptor {
 public:
  explicit Acceptor(HttpConfig config) : config_(std::move(config)) {
    shared_.tls = TlsContext::load(config_.tls);
    const ErrorCode error = config_.uds.empty() ? bind_port() : bind_path();
    if (error) fail_to_listen(error);
  }

  ~Acceptor() {
    if (!config_.uds.empty()) unlink(config_.uds.c_str());
  }

  void run(const Handler& handler, const Shutdown& shutdown) {
    ErrorCode error;
    error = socket_.set_option(tcp::acceptor::reuse_address(true), error);
    if (socket_.listen(kBacklog, error)) fail_to_listen(error);
    config_.limits.connections = std::min(config_.limits.connections, allow_many_sockets());

    const int threads = std::clamp(available_cores() / 4, 1, 4);
    TaskQueue large_bodies(threads);
    shared_.handler = [&](HttpRequest request, const std::shared_ptr<http::Outbox>& reply) {
      if (request.body.size() < kLargeBodyBytes) return handler(request, reply);
      large_bodies.post([&handler, request = std::move(request), reply] {
        if (reply->is_open()) handler(request, reply);
      });
    };
    for (int i = 0; i < threads; ++i) threads_.emplace_back(shared_);

    asio::signal_set signals(io_, SIGINT, SIGTERM);
    signals.async_wait([&](ErrorCode aborted, int) {
      if (aborted || !socket_.is_open()) return;
      signals.async_wait([this](ErrorCode, int) { stop(); });
      drain(shutdown);
    });
    const std::string address = config_.uds.empty() ? http::describe(socket_.local_endpoint()) : "unix:" + config_.uds;
    log::info("Serving on {}://{}", shared_.tls ? "https" : "http", address);
    accept();
    io_.run();

    signals.clear();  // so that another signal ends the process at once
    error = socket_.close(error);
    io_.restart();
    io_.poll();  // the pending accept holds a socket of an I/O thread, so it must end before they do
    shutdown.stopping();
    for (IoThread& thread : threads_) thread.wind_down();
    threads_.clear();
  }

  void stop() {
    asio::post(io_, [this] {
      if (socket_.is_open()) io_.stop();
    });
  }

 private:
  // In the order to try them.
  std::vector<tcp::endpoint> endpoints() {
    const auto port = static_cast<uint16_t>(config_.port);
    if (config_.host.empty()) return {{tcp::v6(), port}, {tcp::v4(), port}};
    ErrorCode error;
    const auto found = tcp::resolver(io_).resolve(config_.host, std::to_string(port), tcp::resolver::passive, error);
    if (error) fail_to_listen(error);
    std::vector<tcp::endpoint> endpoints(found.begin(), found.end());
    std::ranges::stable_partition(endpoints, [](const tcp::endpoint& each) { return each.address().is_v4(); });
    return endpoints;
  }

  ErrorCode bind_port() {
    if (config_.port < 0 || config_.port > 65535) fail("The port must be from 0 to 65535, not {}", config_.port);
    ErrorCode error;
    for (const tcp::endpoint& endpoint : endpoints()) {
      error = bind(endpoint);
      if (!error || error == asio::error::address_in_use) break;
    }
    return error;
  }

  ErrorCode bind_path() {
    if (config_.uds.size() >= sizeof(sockaddr_un::sun_path)) return asio::error::name_too_long;
    const Endpoint endpoint = asio::local::stream_protocol::endpoint(config_.uds);
    // A server that was killed leaves its socket's file behind.
    if (struct stat file{}; lstat(config_.uds.c_str(), &file) == 0 && S_ISSOCK(file.st_mode)) {
      ErrorCode error;
      if (http::Socket(io_).connect(endpoint, error) == asio::error::connection_refused) unlink(config_.uds.c_str());
    }
    return bind(endpoint);
  }

  ErrorCode bind(const Endpoint& endpoint) {
    ErrorCode error;
    error = socket_.close(error);
    if (socket_.open(endpoint.protocol(), error)) return error;
    if (endpoint.protocol().family() == AF_INET6) error = socket_.set_option(asio::ip::v6_only(false), error);
    error = socket_.set_option(tcp::acceptor::reuse_address(true), error);
    if (socket_.bind(endpoint, error)) return error;
    // Sockets that allow reuse can share a port until one listens: a second server would fail only after its load.
    return socket_.set_option(tcp::acceptor::reuse_address(false), error);
  }

  [[noreturn]] void fail_to_listen(ErrorCode error) const {
    if (!config_.uds.empty()) fail("Cannot listen on {}: {}. Choose another with --uds", config_.uds, error.message());
    fail("Cannot listen on port {}{}: {}. Choose another with --port or --host", config_.port,
         config_.host.empty() ? "" : " of " + config_.host, error.message());
  }

  void accept() {
    IoThread& thread = threads_[accepted_++ % threads_.size()];
    socket_.async_accept(thread.io(), [this, &thread](ErrorCode error, http::Socket socket) {
      if (!socket_.is_open()) return;
      if (!error) {
        thread.adopt(std::move(socket));
        return accept();
      }
      // Out of descriptors, most likely. The clients wait in the kernel's queue.
      if (const auto now = http::Clock::now(); now >= next_warning_) {
        log::warning("Cannot accept a connection: {}", error.message());
        next_warning_ = now + kWarningInterval;
      }
      soon(accept_timer_, [this] { accept(); });
    });
  }

  void drain(const Shutdown& shutdown) {
    shared_.draining = true;
    shutdown.draining();
    if (shutdown.timeout.count() > 0) {
      log::info("Draining: {} open requests have {} s to finish", shared_.replies.load(), shutdown.timeout.count());
    }
    stop_when_drained(http::Clock::now() + shutdown.timeout);
  }

  void stop_when_drained(http::Clock::time_point deadline) {
    if (shared_.replies == 0 || http::Clock::now() >= deadline) return stop();
    soon(drain_timer_, [this, deadline] { stop_when_drained(deadline); });
  }

  void soon(asio::steady_timer& timer, std::function<void()> task) {
    timer.expires_after(kPollInterval);
    timer.async_wait([this, task = std::move(task)](ErrorCode) {
      if (socket_.is_open()) task();
    });
  }

  HttpConfig config_;
  http::Shared shared_{config_};
  asio::io_context io_{1};
  asio::basic_socket_acceptor<asio::generic::stream_protocol> socket_{io_};
  asio::steady_timer accept_timer_{io_};
  asio::steady_timer drain_timer_{io_};
  http::Clock::time_point next_warning_;
  std::deque<IoThread> threads_;
  size_t accepted_ = 0;
};

HttpServer::HttpServer(HttpConfig config) : acceptor_(std::make_unique<Acceptor>(std::move(config))) {}

HttpServer::~HttpServer() = default;

void HttpServer::run(const Handler& handler, const Shutdown& shutdown) { acceptor_->run(handler, shutdown); }

void HttpServer::stop() { acceptor_->stop(); }

}  // namespace quire
