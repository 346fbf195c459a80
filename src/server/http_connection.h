#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <fmt/chrono.h>
#include <fmt/format.h>

#include <array>
#include <chrono>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <utility>

#include "base/log.h"
#include "server/http.h"

// One client's socket. Only http.cpp includes this, since Boost is slow to compile.
namespace quire::http {

namespace asio = boost::asio;
namespace beast = boost::beast::http;
using ErrorCode = boost::system::error_code;
using Socket = asio::basic_stream_socket<asio::ip::tcp, asio::io_context::executor_type>;

inline constexpr size_t kMaxHeaderBytes = size_t{64} << 10;
inline constexpr size_t kMaxBodyBytes = size_t{32} << 20;
inline constexpr size_t kMaxQueuedBytes = size_t{16} << 20;  // of events that the socket has not taken
inline constexpr std::chrono::seconds kStallLimit{60};       // without a byte moving, while some wait to
inline constexpr std::chrono::seconds kClosingLimit{2};

class Connection;

// What the connections of one I/O thread share. Only that thread touches them, so they need no locks.
struct Loop {
  const HttpConfig& config;
  const HttpServer::Handler& handler;
  std::unordered_set<Connection*> connections;
  asio::io_context io{1};
};

// One reply on its way from whichever thread makes it to the connection's.
class Outbox final : public HttpReply {
 public:
  struct Progress {
    int status = 0;
    bool streamed = false;
    bool ended = false;
  };

  explicit Outbox(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  void send(int status, std::string_view json) override { put(json, {.status = status, .ended = true}); }
  void stream(std::string_view events) override { put(events, {.status = 200, .streamed = true}); }
  void end_stream(std::string_view events) override { put(events, {.status = 200, .streamed = true, .ended = true}); }

  void on_disconnect(std::function<void()> handler) override {
    std::unique_lock lock(mutex_);
    if (progress_.ended) return;
    if (connection_) {
      on_disconnect_ = std::move(handler);
    } else {
      lock.unlock();
      handler();
    }
  }

  // Moves what has gathered into `bytes`. The next `put` wakes the connection again.
  Progress take(std::string& bytes) {
    bytes.clear();
    const std::scoped_lock lock(mutex_);
    bytes.swap(queued_);
    awake_ = false;
    return progress_;
  }

  void detach() {
    std::unique_lock lock(mutex_);
    connection_.reset();
    const auto handler = std::exchange(on_disconnect_, nullptr);
    const bool ended = progress_.ended;
    lock.unlock();
    if (handler && !ended) handler();
  }

 private:
  void put(std::string_view bytes, Progress progress);

  std::mutex mutex_;
  std::shared_ptr<Connection> connection_;  // null once nothing more can be sent
  std::string queued_;
  Progress progress_;
  bool awake_ = false;  // the connection is due to call `take`
  std::function<void()> on_disconnect_;
};

// A read is pending for as long as the socket is open, also during a reply: that is how a client's leaving is noticed
// without a write.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Loop& loop, Socket socket) : loop_(loop), socket_(std::move(socket)), timer_(loop.io) {}

  asio::io_context& io() { return loop_.io; }

  void start() {
    loop_.connections.insert(this);
    ErrorCode error;
    error = socket_.set_option(asio::ip::tcp::no_delay(true), error);
    const auto peer = socket_.remote_endpoint(error);
    if (loop_.config.access_log) peer_ = fmt::format("{}:{}", peer.address().to_string(), peer.port());
    close_after(kStallLimit);
    read();
  }

  // Writes what the outbox holds, unless a write is under way: its end comes back here.
  void flush() {
    if (!outbox_) return;
    if (!output_.empty()) {
      backed_up_ = true;
      return close_after(kStallLimit);
    }
    const Outbox::Progress progress = outbox_->take(taken_);
    if (progress.status == 0) return;
    if (!std::exchange(header_sent_, true)) append_header(progress);
    if (!progress.streamed || !chunked_) {
      if (!head_only_) output_ += taken_;
    } else {
      if (!taken_.empty()) fmt::format_to(std::back_inserter(output_), "{:x}\r\n{}\r\n", taken_.size(), taken_);
      if (progress.ended) output_ += "0\r\n\r\n";
    }
    reply_ended_ = progress.ended;
    if (reply_ended_ || !output_.empty()) write();
  }

  // The server is stopping: only a reply under way may still leave.
  void wind_down() {
    if (!outbox_) return close();
    keep_alive_ = false;
    close_after(kClosingLimit);
    closing_ = true;
  }

  void close() {
    if (loop_.connections.erase(this) == 0) return;
    ErrorCode error;
    error = socket_.close(error);
    timer_.cancel();
    if (outbox_) std::exchange(outbox_, nullptr)->detach();
  }

 private:
  void close_after(std::chrono::seconds delay) {
    if (closing_) return;
    timer_.expires_after(delay);
    timer_.async_wait([self = shared_from_this()](ErrorCode error) {
      // A wait that ended just before the timer was moved reports no error.
      if (!error && self->timer_.expiry() <= std::chrono::steady_clock::now()) self->close();
    });
  }

  void stay_open() {
    if (!closing_) timer_.expires_at(std::chrono::steady_clock::time_point::max());
  }

  void read() {
    socket_.async_read_some(asio::buffer(buffer_), [self = shared_from_this()](ErrorCode error, size_t size) {
      if (error || !self->socket_.is_open()) return self->close();
      if (!self->unreadable_) self->input_.append(self->buffer_.data(), size);
      if (self->input_.size() > kMaxHeaderBytes + kMaxBodyBytes) return self->close();
      self->parse();
      self->read();
    });
  }

  // Requests that were sent ahead wait in `input_` until the reply before them has left.
  void parse() {
    if (outbox_ || input_.empty()) return;
    if (!parser_) {
      parser_.emplace();
      parser_->header_limit(kMaxHeaderBytes);
      parser_->body_limit(kMaxBodyBytes);
    }
    const bool had_header = parser_->is_header_done();
    ErrorCode error;
    size_t used = 0;
    while (!error && used < input_.size() && !parser_->is_done()) {
      used += parser_->put(asio::buffer(input_) + used, error);
    }
    input_.erase(0, used);
    if (error && error != beast::error::need_more) return refuse(error);
    if (parser_->is_done()) return dispatch();
    close_after(kStallLimit);
    if (!had_header && parser_->is_header_done() && output_.empty() &&
        boost::beast::iequals(parser_->get()[beast::field::expect], "100-continue")) {
      output_ = "HTTP/1.1 100 Continue\r\n\r\n";
      write();
    }
  }

  void dispatch() {
    auto& message = parser_->get();
    const std::string_view target = message.target();
    const HttpRequest request{.method = message.method_string(),
                              .path = std::string(target.substr(0, target.find('?'))),
                              .content_type = message[beast::field::content_type],
                              .request_id = message["X-Request-Id"],
                              .body = std::move(message.body())};
    chunked_ = message.version() >= 11;
    keep_alive_ = chunked_ && message.keep_alive();
    head_only_ = message.method() == beast::verb::head;
    begin_reply(fmt::format("{} {}", request.method, request.path));
    loop_.handler(request, outbox_);
  }

  void refuse(ErrorCode error) {
    int status = 400;
    std::string message = fmt::format("The request is not valid HTTP: {}.", error.message());
    if (error == beast::error::body_limit) {
      status = 413;
      message = fmt::format("The request's body is larger than {}.", log::bytes(kMaxBodyBytes));
    } else if (error == beast::error::header_limit) {
      status = 431;
      message = fmt::format("The request's header is larger than {}.", log::bytes(kMaxHeaderBytes));
    }
    unreadable_ = true;
    keep_alive_ = head_only_ = false;
    input_.clear();
    begin_reply("-");
    outbox_->send(status, loop_.config.error_body(status, message));
  }

  void begin_reply(std::string request_line) {
    request_line_ = std::move(request_line);
    parser_.reset();
    stay_open();
    header_sent_ = false;
    outbox_ = std::make_shared<Outbox>(shared_from_this());
  }

  void append_header(const Outbox::Progress& progress) {
    const auto out = std::back_inserter(output_);
    const std::string_view reason = beast::obsolete_reason(beast::int_to_status(progress.status));
    const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
    fmt::format_to(out, "HTTP/1.1 {} {}\r\ndate: {:%a, %d %b %Y %T} GMT\r\n", progress.status, reason, now);
    if (progress.streamed) {
      output_ += "content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n";
      if (chunked_) output_ += "transfer-encoding: chunked\r\n";
    } else {
      if (!taken_.empty()) output_ += "content-type: application/json\r\n";
      fmt::format_to(out, "content-length: {}\r\n", taken_.size());
    }
    output_ += keep_alive_ ? "\r\n" : "connection: close\r\n\r\n";
    if (loop_.config.access_log) log::info("{} {} {}", peer_, request_line_, progress.status);
  }

  void write() {
    if (reply_ended_ || backed_up_) close_after(kStallLimit);
    socket_.async_write_some(asio::buffer(output_) + written_,
                             [self = shared_from_this()](ErrorCode error, size_t size) {
                               if (error || !self->socket_.is_open()) return self->close();
                               self->written_ += size;
                               if (self->written_ < self->output_.size()) return self->write();
                               self->output_.clear();
                               self->written_ = 0;
                               if (std::exchange(self->backed_up_, false)) self->stay_open();
                               self->reply_ended_ ? self->end_reply() : self->flush();
                             });
  }

  void end_reply() {
    if (closing_) return close();
    std::exchange(outbox_, nullptr)->detach();
    reply_ended_ = false;
    output_.shrink_to_fit();
    std::string().swap(taken_);
    if (keep_alive_) {
      close_after(std::chrono::seconds(loop_.config.keep_alive_seconds));
      return parse();
    }
    // Closing with unread input would reset the connection, and the client could lose the reply.
    unreadable_ = true;
    input_.clear();
    ErrorCode error;
    error = socket_.shutdown(Socket::shutdown_send, error);
    close_after(kClosingLimit);
  }

  Loop& loop_;
  Socket socket_;
  asio::steady_timer timer_;
  std::string peer_;
  bool closing_ = false;  // the timer is final

  std::array<char, size_t{16} << 10> buffer_;
  std::string input_;        // read but not parsed
  bool unreadable_ = false;  // no more requests will be served, so input is dropped
  std::optional<beast::request_parser<beast::string_body>> parser_;

  std::shared_ptr<Outbox> outbox_;  // set from a request's last byte to its reply's
  std::string request_line_;
  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;
  bool header_sent_ = false;
  bool reply_ended_ = false;  // `output_` holds the reply's last bytes
  bool backed_up_ = false;    // more waits behind the write under way
  std::string taken_;
  std::string output_;  // not empty while a write is under way
  size_t written_ = 0;
};

// It posts under the lock, so that nothing reaches a loop after its last connection has closed.
inline void Outbox::put(std::string_view bytes, Progress progress) {
  const std::scoped_lock lock(mutex_);
  if (!connection_ || progress_.ended) return;
  if (queued_.size() > kMaxQueuedBytes) {
    log::warning("Dropped a client that had left {} of its stream unread", log::bytes(kMaxQueuedBytes));
    asio::io_context& io = connection_->io();
    asio::post(io, [connection = std::move(connection_)] { connection->close(); });
    return;
  }
  queued_ += bytes;
  progress_ = progress;
  if (!std::exchange(awake_, true)) asio::post(connection_->io(), [connection = connection_] { connection->flush(); });
}

}  // namespace quire::http
