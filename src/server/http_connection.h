#pragma once

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <optional>
#include <unordered_set>
#include <utility>

#include "base/log.h"
#include "server/http.h"
#include "server/http_outbox.h"
#include "server/http_parser.h"
#include "server/tls.h"

// One client's socket. Only http.cpp includes this, since Asio is slow to compile.
namespace quire::http {

namespace asio = boost::asio;
using Clock = std::chrono::steady_clock;
using ErrorCode = boost::system::error_code;
using Endpoint = asio::generic::stream_protocol::endpoint;
using Socket = asio::basic_stream_socket<asio::generic::stream_protocol, asio::io_context::executor_type>;

inline constexpr std::chrono::seconds kClosingLimit{2};
inline constexpr size_t kReadBytes = size_t{64} << 10;
inline constexpr size_t kLoggedBytes = 256;  // of a request's line

inline std::string describe(const Endpoint& endpoint) {
  const int family = endpoint.protocol().family();
  if (family != AF_INET && family != AF_INET6) return "-";
  asio::ip::tcp::endpoint ip;
  std::memcpy(ip.data(), endpoint.data(), std::min(endpoint.size(), ip.capacity()));
  const std::string address = ip.address().to_string();
  return fmt::format("{}:{}", family == AF_INET6 ? "[" + address + "]" : address, ip.port());
}

// What all connections share.
struct Shared {
  const HttpConfig& config;
  std::function<void(HttpRequest, const std::shared_ptr<Outbox>&)> handler;
  std::unique_ptr<const TlsContext> tls;
  std::shared_ptr<Budget> bodies = std::make_shared<Budget>(config.limits.total_body_bytes);
  std::shared_ptr<Budget> unread = std::make_shared<Budget>(config.limits.total_unread_bytes);
  std::atomic<size_t> connections{0};  // not counting the surplus
  std::atomic<size_t> replies{0};      // that have yet to leave
  std::atomic<bool> draining{false};
};

class Connection;

// What the connections of one I/O thread share. Only that thread touches them, so they need no locks.
struct Loop {
  Shared& shared;
  std::unordered_set<Connection*> connections;
  std::array<char, kReadBytes> buffer{};  // so that a waiting connection holds none
  asio::io_context io{1};
};

// It waits for input also during a reply: that is how a client's leaving is noticed without a write.
class Connection final : public Outbox::Reader, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Loop& loop, Socket socket)
      : loop_(loop),
        shared_(loop.shared),
        limits_(shared_.config.limits),
        socket_(std::move(socket)),
        timer_(loop.io) {}

  void start() {
    loop_.connections.insert(this);
    surplus_ = ++shared_.connections > limits_.connections;
    if (surplus_) --shared_.connections;
    ErrorCode error;
    error = socket_.set_option(asio::ip::tcp::no_delay(true), error);
    if (socket_.non_blocking(true, error)) return close();
    if (shared_.config.access_log) peer_ = describe(socket_.remote_endpoint(error));
    if (shared_.tls) tls_ = shared_.tls->accept();
    if (shared_.tls && !tls_) return close();
    close_after(limits_.stall);
    read();
  }

  void flush_soon() override {
    asio::post(loop_.io, [self = shared_from_this()] { self->flush(); });
  }

  void close_soon() override {
    asio::post(loop_.io, [self = shared_from_this()] { self->close(); });
  }

  // The server is stopping: only a reply under way may still leave.
  void wind_down() {
    if (!outbox_) return close();
    keep_alive_ = false;
    close_after(kClosingLimit);
    closing_ = true;
  }

 private:
  // A request from its first byte to its last.
  struct Arrival {
    explicit Arrival(const Shared& shared) : parser(shared.config.limits), body(shared.bodies) {}

    RequestParser parser;
    Lease body;
    Clock::time_point start = Clock::now();
  };

  void close() {
    if (loop_.connections.erase(this) == 0) return;
    if (!surplus_) --shared_.connections;
    ErrorCode error;
    error = socket_.close(error);
    timer_.cancel();
    arrival_.reset();
    if (outbox_) drop_outbox();
  }

  void drop_outbox() {
    std::exchange(outbox_, nullptr)->detach();
    --shared_.replies;
  }

  void close_after(Clock::duration delay) {
    if (closing_) return;
    timer_.expires_after(surplus_ ? std::min<Clock::duration>(delay, kClosingLimit) : delay);
    timer_.async_wait([self = shared_from_this()](ErrorCode error) {
      // A wait that ended just before the timer was moved reports no error.
      if (error || self->timer_.expiry() > Clock::now()) return;
      self->arrival_ ? self->refuse({408, "The request arrived too slowly."}) : self->close();
    });
  }

  void stay_open() {
    if (!closing_) timer_.expires_at(Clock::time_point::max());
  }

  void read() {
    // Requests that were sent ahead wait for the reply before them: a few here, and the rest in the kernel.
    if (reading_ || !socket_.is_open() || (outbox_ && input_.size() > kReadBytes)) return;
    reading_ = true;
    socket_.async_wait(Socket::wait_read, [self = shared_from_this()](ErrorCode error) {
      self->reading_ = false;
      if (error || !self->receive()) return self->close();
      self->parse();
      self->read();
    });
  }

  // False if the client has gone, or has broken TLS.
  bool receive() {
    ErrorCode error;
    const size_t size = socket_.read_some(asio::buffer(loop_.buffer), error);
    if (error) return error == asio::error::would_block;
    if (unreadable_) return true;
    const std::string_view bytes(loop_.buffer.data(), size);
    if (!tls_) {
      input_ += bytes;
      return true;
    }
    const bool open = tls_->decrypt(bytes, input_);
    if (output_.empty() && tls_->has_output()) write();  // the handshake, or an alert
    return open;
  }

  void parse() {
    if (outbox_ || input_.empty()) return;
    if (!arrival_) {
      arrival_.emplace(shared_);
      reply_headers_.clear();
      close_after(limits_.stall);
    }
    RequestParser& parser = arrival_->parser;
    const bool had_header = parser.has_header();
    if (!had_header) {
      if (const auto refusal = parser.read_header(input_)) return refuse(*refusal);
      if (!parser.has_header() || !admit(*arrival_)) return;
    }
    if (const auto refusal = parser.read_body(input_)) return refuse(*refusal);
    const size_t size = parser.request().body.size();
    if (!arrival_->body.resize(size)) return refuse({503, "The server holds too many large requests. Try again."});
    if (parser.done()) {
      HttpRequest request = begin_reply(*arrival_, true);
      return shared_.handler(std::move(request), outbox_);
    }
    const std::chrono::milliseconds earned(size * 1000 / limits_.body_bytes_per_second);
    close_after(limits_.stall + std::min(arrival_->start + earned - Clock::now(), Clock::duration::zero()));
    if (!had_header && parser.expects_continue()) {
      pending_ += "HTTP/1.1 100 Continue\r\n\r\n";
      if (output_.empty()) write();
    }
  }

  // False if the header alone has been answered.
  bool admit(Arrival& arrival) {
    Screening screening = shared_.config.screen(arrival.parser.request());
    reply_headers_ = std::move(screening.headers);
    if (screening.status != 0) {
      begin_reply(arrival, arrival.parser.done());
      outbox_->send(screening.status, screening.body);
      return false;
    }
    // A full server is not a dead one, so a probe still gets its answer.
    if (surplus_ && !arrival.parser.done()) {
      refuse({503, fmt::format("The server has its most connections open, {}. Try again.", limits_.connections)});
      return false;
    }
    return true;
  }

  void refuse(const Refusal& refusal) {
    if (!arrival_) return;
    begin_reply(*arrival_, false);
    outbox_->send(refusal.status, refusal.json());
  }

  // Ends the arrival. Unless it was `whole`, the start of the next request cannot be found.
  HttpRequest begin_reply(Arrival& arrival, bool whole) {
    HttpRequest request = std::move(arrival.parser.request());
    chunked_ = arrival.parser.is_http_1_1();
    keep_alive_ = whole && !surplus_ && arrival.parser.wants_keep_alive();
    head_only_ = request.method == "HEAD";
    header_sent_ = false;
    request_line_.clear();
    if (shared_.config.access_log && std::ranges::count(shared_.config.unlogged_paths, request.path) == 0) {
      request_line_ = fmt::format("{} {}", request.method, request.path).substr(0, kLoggedBytes);
    }
    if (!whole) ignore_input();
    if (input_.empty()) input_.shrink_to_fit();
    stay_open();
    outbox_ = std::make_shared<Outbox>(shared_from_this(), limits_.unread_bytes, Lease(shared_.unread),
                                       std::move(arrival.body));
    ++shared_.replies;
    arrival_.reset();
    return request;
  }

  void ignore_input() {
    unreadable_ = true;
    input_.clear();
  }

  // Writes what the outbox holds, unless a write is under way: its end comes back here.
  void flush() {
    if (!outbox_) return;
    if (!output_.empty()) {
      if (!std::exchange(backed_up_, true)) close_after(limits_.stall);
      return;
    }
    const Outbox::Progress progress = outbox_->take(taken_);
    if (progress.status == 0) return;
    if (!std::exchange(header_sent_, true)) append_header(progress);
    if (!progress.streamed || !chunked_) {
      if (!head_only_) pending_ += taken_;
    } else {
      if (!taken_.empty()) fmt::format_to(std::back_inserter(pending_), "{:x}\r\n{}\r\n", taken_.size(), taken_);
      if (progress.ended) pending_ += "0\r\n\r\n";
    }
    empty(taken_);
    reply_ended_ = progress.ended;
    if (!pending_.empty()) return write();
    if (reply_ended_) end_reply();
  }

  // A buffer that is reused saves an allocation for every token, but one that a burst has grown would stay large.
  static void empty(std::string& buffer) {
    buffer.clear();
    if (buffer.capacity() > 4096) buffer.shrink_to_fit();
  }

  void append_header(const Outbox::Progress& progress) {
    const auto out = std::back_inserter(pending_);
    const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
    fmt::format_to(out, "HTTP/1.1 {} {}\r\ndate: {:%a, %d %b %Y %T} GMT\r\n{}", progress.status,
                   reason_phrase(progress.status), now, reply_headers_);
    if (progress.streamed || !taken_.empty()) fmt::format_to(out, "content-type: {}\r\n", progress.type);
    if (progress.streamed) {
      pending_ += "cache-control: no-cache\r\n";
      if (chunked_) pending_ += "transfer-encoding: chunked\r\n";
    } else {
      fmt::format_to(out, "content-length: {}\r\n", taken_.size());
    }
    if (shared_.draining) keep_alive_ = false;
    pending_ += keep_alive_ ? "\r\n" : "connection: close\r\n\r\n";
    if (!request_line_.empty()) log::info("{} {:?} {}", peer_, request_line_, progress.status);
  }

  // No write may be under way.
  void write() {
    if (!tls_) {
      output_.swap(pending_);
    } else if (!tls_->encrypt(pending_, reply_ended_ && !keep_alive_, output_)) {
      return close_soon();
    }
    empty(pending_);
    write_rest(0);
  }

  void write_rest(size_t written) {
    if (reply_ended_ || backed_up_) close_after(limits_.stall);
    socket_.async_write_some(asio::buffer(output_) + written,
                             [self = shared_from_this(), written](ErrorCode error, size_t size) {
                               if (error || !self->socket_.is_open()) return self->close();
                               written + size < self->output_.size() ? self->write_rest(written + size) : self->wrote();
                             });
  }

  void wrote() {
    empty(output_);
    if (!pending_.empty() || (tls_ && tls_->has_output())) return write();
    if (std::exchange(backed_up_, false)) stay_open();
    reply_ended_ ? end_reply() : flush();
  }

  void end_reply() {
    if (closing_) return close();
    drop_outbox();
    reply_ended_ = false;
    if (keep_alive_) {
      close_after(std::chrono::seconds(shared_.config.keep_alive_seconds));
      parse();
    } else {
      // Closing with unread input would reset the connection, and the client could lose the reply.
      ignore_input();
      ErrorCode error;
      error = socket_.shutdown(Socket::shutdown_send, error);
      close_after(kClosingLimit);
    }
    read();
  }

  Loop& loop_;
  Shared& shared_;
  const HttpLimits& limits_;
  Socket socket_;
  std::unique_ptr<TlsSession> tls_;
  asio::steady_timer timer_;
  std::string peer_;
  bool surplus_ = false;  // over the limit on connections: it gets one short exchange
  bool closing_ = false;  // the timer is final

  bool reading_ = false;
  bool unreadable_ = false;  // no more requests will be served, so input is dropped
  std::string input_;        // read but not parsed
  std::optional<Arrival> arrival_;

  std::shared_ptr<Outbox> outbox_;  // set from a request's last byte to its reply's
  std::string request_line_;        // empty if it is not to be logged
  std::string reply_headers_;
  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;
  bool header_sent_ = false;
  bool reply_ended_ = false;  // `output_` holds the reply's last bytes
  bool backed_up_ = false;    // more waits behind the write under way
  std::string taken_;
  std::string pending_;  // for the next write, before TLS
  std::string output_;   // not empty while a write is under way
};

}  // namespace quire::http
