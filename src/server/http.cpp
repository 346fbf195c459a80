#include "server/http.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/signal_set.hpp>
#include <sys/resource.h>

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
using http::ErrorCode;

// Parsing this much JSON takes about a millisecond: the longest that a thread's other sockets should wait.
constexpr size_t kLargeBodyBytes = size_t{64} << 10;
constexpr int kBacklog = 65535;  // the kernel cuts it to net.core.somaxconn

// The usual soft limit of 1,024 is fewer than the streams of one batch.
void allow_many_sockets() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Serves its connections until the destructor has seen the last one close.
class IoThread {
 public:
  IoThread(const HttpConfig& config, const HttpServer::Handler& handler)
      : loop_{config, handler}, work_(loop_.io.get_executor()), thread_([this] { loop_.io.run(); }) {}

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
    if (config_.port < 0 || config_.port > 65535) fail("The port must be from 0 to 65535, not {}", config_.port);
    ErrorCode error;
    for (const tcp::endpoint& endpoint : endpoints()) {
      error = bind(endpoint);
      if (!error || error == asio::error::address_in_use) break;
    }
    if (error) fail_to_listen(error);
  }

  void run(const Handler& handler, const std::function<void()>& stopping) {
    ErrorCode error;
    error = socket_.set_option(tcp::acceptor::reuse_address(true), error);
    if (socket_.listen(kBacklog, error)) fail_to_listen(error);
    allow_many_sockets();

    const int threads = std::clamp(available_cores() / 4, 1, 4);
    TaskQueue large_bodies(threads);
    handler_ = [&](const HttpRequest& request, const std::shared_ptr<HttpReply>& reply) {
      if (request.body.size() < kLargeBodyBytes) return handler(request, reply);
      large_bodies.post([&handler, request, reply] { handler(request, reply); });
    };
    for (int i = 0; i < threads; ++i) threads_.emplace_back(config_, handler_);

    asio::signal_set signals(io_, SIGINT, SIGTERM);
    signals.async_wait([this](ErrorCode, int) { stop(); });
    const tcp::endpoint local = socket_.local_endpoint();
    const std::string address = local.address().to_string();
    log::info("Serving on http://{}:{}", local.address().is_v6() ? "[" + address + "]" : address, local.port());
    accept();
    io_.run();

    signals.clear();  // so that a second signal ends the process at once
    error = socket_.close(error);
    io_.restart();
    io_.poll();  // the pending accept holds a socket of an I/O thread, so it must end before they do
    stopping();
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

  ErrorCode bind(const tcp::endpoint& endpoint) {
    ErrorCode error;
    error = socket_.close(error);
    if (socket_.open(endpoint.protocol(), error)) return error;
    if (endpoint.address().is_v6()) error = socket_.set_option(asio::ip::v6_only(false), error);
    error = socket_.set_option(tcp::acceptor::reuse_address(true), error);
    if (socket_.bind(endpoint, error)) return error;
    // Sockets that allow reuse can share a port until one listens: a second server would fail only after its load.
    return socket_.set_option(tcp::acceptor::reuse_address(false), error);
  }

  [[noreturn]] void fail_to_listen(ErrorCode error) const {
    fail("Cannot listen on port {}{}: {}. Choose another with --port or --host", config_.port,
         config_.host.empty() ? "" : " of " + config_.host, error.message());
  }

  void accept() {
    IoThread& thread = threads_[accepted_++ % threads_.size()];
    socket_.async_accept(thread.io(), [this, &thread](ErrorCode error, http::Socket socket) {
      if (!socket_.is_open()) return;
      if (error) {
        log::warning("Cannot accept a connection: {}", error.message());
        std::this_thread::sleep_for(std::chrono::milliseconds(100));  // out of descriptors, most likely
      } else {
        thread.adopt(std::move(socket));
      }
      accept();
    });
  }

  HttpConfig config_;
  Handler handler_;
  asio::io_context io_{1};
  tcp::acceptor socket_{io_};
  std::deque<IoThread> threads_;
  size_t accepted_ = 0;
};

HttpServer::HttpServer(HttpConfig config) : acceptor_(std::make_unique<Acceptor>(std::move(config))) {}

HttpServer::~HttpServer() = default;

void HttpServer::run(const Handler& handler, const std::function<void()>& stopping) {
  acceptor_->run(handler, stopping);
}

void HttpServer::stop() { acceptor_->stop(); }

}  // namespace quire
