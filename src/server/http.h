#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/http_config.h"

// HTTP/1.1 with server-sent events. Boost stays behind this header.
namespace quire {

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  std::string content_type;
  std::string request_id;  // the X-Request-Id header
  std::string body;
  std::string query;
  std::vector<std::pair<std::string, std::string>> headers;  // the names in lower case

  // The first with this name, or empty.
  std::string_view header(std::string_view name) const {
    for (const auto& [each, value] : headers) {
      if (each == name) return value;
    }
    return {};
  }
};

// The way back to one client: either one `send`, or any number of `stream` calls and then `end_stream`. Any thread may
// call, and no call waits for the network. Once the client has gone, they do nothing.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  virtual void send(int status, std::string_view json) = 0;

  // For a body that is not JSON. `type` must be a literal.
  virtual void send_as(int status, std::string_view /*type*/, std::string_view body) { send(status, body); }

  // The first call also sends the header. Events that gather while the socket is busy leave in one write, and a client
  // that lets too many gather is dropped.
  virtual void stream(std::string_view events) = 0;
  virtual void end_stream(std::string_view events) = 0;

  // `handler` runs if the connection ends before the reply does; at once if it has ended already.
  virtual void on_disconnect(std::function<void()> handler) = 0;
};

// What is decided from a request's header alone.
struct Screening {
  std::string headers;  // for the reply, each ending in CRLF
  int status = 0;       // if set, this and `body` are the reply, and the request's body is never read
  std::string body;
};

struct HttpConfig {
  std::string host;  // empty is every interface
  int port = 0;
  std::string uds;  // in place of both
  int keep_alive_seconds = 0;
  bool access_log = false;
  std::vector<std::string> unlogged_paths;
  TlsConfig tls;
  HttpLimits limits;
  std::function<Screening(HttpRequest&)> screen;  // on any I/O thread; it may rewrite the path
};

class HttpServer {
 public:
  // Runs on an I/O thread, so it must not wait; a request with a large body gets a thread that serves no socket.
  using Handler = std::function<void(const HttpRequest&, const std::shared_ptr<HttpReply>&)>;

  struct Shutdown {
    std::chrono::seconds timeout{0};  // for the open replies to end after a signal
    std::function<void()> draining;   // that time has begun; requests still come
    std::function<void()> stopping;   // it is over
  };

  // Takes the port without listening on it and reads the certificates, or throws Error.
  explicit HttpServer(HttpConfig config);
  ~HttpServer();

  // Serves until `stop`, or until the draining after SIGINT or SIGTERM is over; a second signal cuts that short. Then
  // gives the open replies a moment to leave, and returns with every connection closed.
  void run(const Handler& handler, const Shutdown& shutdown);

  // From any thread, before `run` or during it.
  void stop();

 private:
  class Acceptor;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace quire
