#pragma once

#include <memory>
#include <string>
#include <vector>

#include "frontend/frontend.h"

namespace quire {

class HttpServer;

struct ServerConfig {
  std::string host;                      // empty is every interface, IPv4 and IPv6
  int port = 8000;                       // 0 picks a free one
  std::string model;                     // as the user named it
  std::vector<std::string> model_names;  // all are accepted and replies use the first; empty means `model`
  // How long an idle connection stays open: longer than clients' pools keep one, or they would reuse it as it closes.
  int keep_alive_seconds = 75;
  bool access_log = true;
  bool prompt_tokens_details = false;  // report `usage.prompt_tokens_details.cached_tokens`
};

// The OpenAI-compatible HTTP server.
class Server {
 public:
  // Takes the port, or throws Error. Make the server before loading the model, so that a taken port fails at once.
  // Connections are refused until `run`.
  explicit Server(ServerConfig config);
  ~Server();

  // Logs the address and serves until SIGINT or SIGTERM. If the engine dies, throws Error with the reason. Either way,
  // open requests first get an error. Call it once.
  void run(Frontend& frontend);

 private:
  ServerConfig config_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace quire
