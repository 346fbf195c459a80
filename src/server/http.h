#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

// HTTP/1.1 with server-sent events. Boost stays behind this header.
namespace quire {

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  std::string content_type;
  std::string request_id;  // the X-Request-Id header
  std::string body;
};

// The way back to one client: either one `send`, or any number of `stream` calls and then `end_stream`. Any thread may
// call, and no call waits for the network. Once the client has gone, they do nothing.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  virtual void send(int status, std::string_view json) = 0;

  // The first call also sends the header. Events that gather while the socket is busy leave in one write, and a client
  // that lets too many gather is dropped.
  virtual void stream(std::string_view events) = 0;
  virtual void end_stream(std::string_view events) = 0;

  // `handler` runs if the connection ends before the reply does; at once if it has ended already.
  virtual void on_disconnect(std::function<void()> handler) = 0;
};

struct HttpConfig {
  std::string host;  // empty is every interface
  int port = 0;
  int keep_alive_seconds = 0;
  bool access_log = false;
  std::function<std::string(int status, std::string_view message)> error_body;  // for what is not valid HTTP
};

class HttpServer {
 public:
  // Runs on an I/O thread, so it must not wait; a request with a large body gets a thread that serves no socket.
  using Handler = std::function<void(const HttpRequest&, const std::shared_ptr<HttpReply>&)>;

  // Takes the port without listening on it, or throws Error.
  explicit HttpServer(HttpConfig config);
  ~HttpServer();

  // Accepts connections until SIGINT, SIGTERM or `stop`. Then calls `stopping`, gives the open replies a moment to
  // leave, and returns with every connection closed.
  void run(const Handler& handler, const std::function<void()>& stopping);

  // From any thread, before `run` or during it.
  void stop();

 private:
  class Acceptor;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace quire
