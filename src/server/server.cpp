#include "server/server.h"

#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/api.h"
#include "server/http.h"
#include "server/json_text.h"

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

}  // namespace

Server::Server(ServerConfig config)
    : config_(std::move(config)),
      http_(std::make_unique<HttpServer>(HttpConfig{
          .host = config_.host,
          .port = config_.port,
          .keep_alive_seconds = config_.keep_alive_seconds,
          .access_log = config_.access_log,
          .error_body = [](int status, std::string_view message) { return error_json(status, "Bad Request", message); },
      })) {}

Server::~Server() = default;

void Server::run(Frontend& frontend) {
  std::optional<std::string> fault;
  {
    const FaultWatch watch(frontend, [&](const std::string& reason) {
      fault = reason;
      http_->stop();
    });
    const Api api(config_, frontend);
    http_->run([&](const HttpRequest& request, const Api::ReplyPtr& reply) { api.handle(request, reply); },
               [&] { frontend.close(); });
  }
  if (fault) fail("The engine has stopped: {}", *fault);
  log::info("Stopped");
}

}  // namespace quire
