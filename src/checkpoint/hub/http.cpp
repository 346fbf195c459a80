#include "checkpoint/hub/http.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <openssl/evp.h>

#include <limits>
#include <set>

#include "base/version.h"

namespace quire::checkpoint {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Parser = http::response_parser<http::buffer_body>;

constexpr size_t kReadBytes = 1 << 18;
constexpr uint32_t kMaxHeaderBytes = 1 << 16;

asio::ssl::context& tls_context() {
  static asio::ssl::context shared = [] {
    asio::ssl::context context(asio::ssl::context::tls_client);
    context.set_default_verify_paths();
    context.set_verify_mode(asio::ssl::verify_peer);
    SSL_CTX_set_min_proto_version(context.native_handle(), TLS1_2_VERSION);
    return context;
  }();
  return shared;
}

// Blocking calls with a time limit, which Asio has only for its asynchronous ones.
class Connection {
 public:
  Connection(const Url& url, std::chrono::milliseconds timeout) : peer_(url.authority()), timeout_(timeout) {
    const auto addresses = tcp::resolver(io_).resolve(url.host, url.port, error_);
    std::set<int> silent;  // where one address of IPv4 or IPv6 times out, so will the rest
    for (const auto& address : addresses) {
      const int family = address.endpoint().protocol().family();
      if (silent.contains(family)) continue;
      socket_ = tcp::socket(io_);
      socket_.async_connect(address.endpoint(), Done{this});
      if (wait()) return;
      if (error_ == asio::error::timed_out) silent.insert(family);
    }
    give_up("cannot connect to");
  }

  void start_tls(const Url& url) {
    peer_ = url.authority();
    SSL* ssl = tls_.emplace(socket_, tls_context()).native_handle();
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), url.host.c_str()) != 1) {
      QUIRE_CHECK(SSL_set1_host(ssl, url.host.c_str()) == 1);
      SSL_set_tlsext_host_name(ssl, url.host.c_str());
    }
    tls_->async_handshake(asio::ssl::stream_base::client, Done{this});
    if (wait()) return;
    if (const auto result = SSL_get_verify_result(ssl); result != X509_V_OK) {
      throw Unavailable(fmt::format("the certificate of {} is not trusted ({}); SSL_CERT_FILE can name its authority",
                                    peer_, X509_verify_cert_error_string(result)));
    }
    give_up("cannot start TLS with");
  }

  void send(std::string_view text) {
    for (asio::const_buffer rest(text.data(), text.size()); rest.size() > 0; rest += count_) {
      tls_ ? tls_->async_write_some(rest, Done{this}) : socket_.async_write_some(rest, Done{this});
      if (!wait()) give_up("cannot write to");
    }
  }

  void read_header(Parser& parser) {
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(std::numeric_limits<uint64_t>::max());
    while (!parser.is_header_done()) advance(parser);
  }

  // Hands the parser what has arrived, or waits for more if it needs that.
  void advance(Parser& parser) {
    if (buffer_.size() > 0) {
      buffer_.consume(parser.put(buffer_.cdata(), error_));
      if (!error_ || error_ == http::error::need_buffer) return;
      if (error_ != http::error::need_more) give_up("cannot understand");
    }
    const asio::mutable_buffer room = buffer_.prepare(kReadBytes);
    tls_ ? tls_->async_read_some(room, Done{this}) : socket_.async_read_some(room, Done{this});
    if (wait()) return buffer_.commit(count_);
    const bool closed = error_ == asio::error::eof || error_ == asio::ssl::error::stream_truncated;
    if (!closed || !parser.is_header_done() || !parser.need_eof()) give_up("lost the connection to");
    parser.put_eof(error_);
  }

 private:
  struct Done {
    Connection* connection;
    void operator()(const error_code& error, size_t count = 0) const {
      connection->error_ = error;
      connection->count_ = count;
    }
  };

  bool wait() {
    io_.restart();
    io_.run_for(timeout_);
    if (!io_.stopped()) {
      socket_.close();
      io_.run();
      error_ = asio::error::timed_out;
    }
    return !error_;
  }

  [[noreturn]] void give_up(std::string_view what) const {
    throw Interrupted(fmt::format("{} {} ({})", what, peer_, error_.message()));
  }

  std::string peer_;
  std::chrono::milliseconds timeout_;
  asio::io_context io_{1};
  tcp::socket socket_{io_};
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  boost::beast::flat_buffer buffer_;
  error_code error_;  // of the last operation, like count_
  size_t count_ = 0;
};

std::string proxy_headers(const Url& proxy) {
  if (proxy.credentials.empty()) return {};
  return fmt::format("Proxy-Authorization: {}\r\n", basic_authorization(proxy.credentials));
}

void open_tunnel(Connection& connection, const Url& proxy, const Url& url) {
  connection.send(
      fmt::format("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n{1}\r\n", url.authority(true), proxy_headers(proxy)));
  Parser parser;
  parser.skip(true);
  connection.read_header(parser);
  if (const unsigned status = parser.get().result_int(); status / 100 != 2) {
    throw Unavailable(
        fmt::format("the proxy {} refused to connect to {} (HTTP {})", proxy.authority(), url.authority(), status));
  }
}

}  // namespace

struct HttpResponse::State {
  State(const Url& url, std::chrono::milliseconds timeout) : connection(url, timeout) {}

  Connection connection;
  Parser parser;
};

HttpResponse::HttpResponse(const HttpRequest& request) {
  const Url& url = request.url;
  const std::optional<Url> proxy = url.proxy();
  state_ = std::make_unique<State>(proxy.value_or(url), request.timeout);
  if (proxy && url.tls) open_tunnel(state_->connection, *proxy, url);
  if (url.tls) state_->connection.start_tls(url);

  const char* method = request.head ? "HEAD" : request.body.empty() ? "GET" : "POST";
  const bool relayed = proxy && !url.tls;
  std::string text = fmt::format(
      "{} {}{} HTTP/1.1\r\nHost: {}\r\nUser-Agent: quire/{}\r\nAccept-Encoding: identity\r\nConnection: close\r\n{}",
      method, relayed ? url.origin() : "", url.target, url.authority(), version(),
      relayed ? proxy_headers(*proxy) : "");
  for (const auto& [name, value] : request.headers) text += fmt::format("{}: {}\r\n", name, value);
  if (!request.body.empty()) text += fmt::format("Content-Length: {}\r\n", request.body.size());
  state_->connection.send(text + "\r\n" + request.body);
  state_->parser.skip(request.head);
  state_->connection.read_header(state_->parser);
}

HttpResponse::HttpResponse(HttpResponse&&) noexcept = default;
HttpResponse::~HttpResponse() = default;

int HttpResponse::status() const { return static_cast<int>(state_->parser.get().result_int()); }

std::string HttpResponse::header(std::string_view name) const { return state_->parser.get()[name]; }

size_t HttpResponse::read(std::span<char> buffer) {
  Parser& parser = state_->parser;
  auto& body = parser.get().body();
  body.data = buffer.data();
  body.size = buffer.size();
  while (body.size == buffer.size() && !parser.is_done()) state_->connection.advance(parser);
  return buffer.size() - body.size;
}

std::string basic_authorization(std::string_view credentials) {
  std::string text(credentials.size() / 3 * 4 + 5, 0);
  text.resize(EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()),
                              reinterpret_cast<const uint8_t*>(credentials.data()),
                              static_cast<int>(credentials.size())));
  return "Basic " + text;
}

}  // namespace quire::checkpoint
