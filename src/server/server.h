#pragma once

#include <memory>

#include "frontend/frontend.h"
#include "server/server_config.h"

namespace quire {

class HttpServer;

// The OpenAI-compatible HTTP server.
class Server {
 public:
  // Takes the port, or throws Error. Make the server before loading the model, so that a taken port fails at once.
  // Connections are refused until `run`.
  explicit Server(ServerConfig config);
  ~Server();

  // Logs the address and serves until SIGINT or SIGTERM, then drains. If the engine dies, throws Error with the reason.
  // Either way, the requests that are still open first get an error. Call it once.
  void run(Frontend& frontend);

 private:
  ServerConfig config_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace quire
