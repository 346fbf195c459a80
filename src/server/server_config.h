#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "server/api_request.h"
#include "server/http_config.h"

namespace quire {

// Which web pages a browser lets call the server. "*" in a list allows all.
struct CorsConfig {
  std::vector<std::string> origins;  // none by default
  std::vector<std::string> methods{"*"};
  std::vector<std::string> headers{"*"};
  bool credentials = false;
};

struct ServerConfig {
  std::string host;                      // empty is every interface, IPv4 and IPv6
  int port = 8000;                       // 0 picks a free one
  std::string uds;                       // a Unix socket's path, in place of the host and port
  std::string model;                     // as the user named it
  std::vector<std::string> model_names;  // all are accepted and replies use the first; empty means `model`
  // How long an idle connection stays open: longer than clients' pools keep one, or they would reuse it as it closes.
  int keep_alive_seconds = 75;
  bool access_log = true;
  std::vector<std::string> unlogged_paths;  // left out of the access log
  ReplyConfig reply;

  std::vector<std::string> api_keys;  // any one passes; with none, no key is needed
  CorsConfig cors;
  TlsConfig tls;
  std::string root_path;            // a prefix that a proxy may leave on the paths
  bool request_id_headers = false;  // every reply carries X-Request-Id
  bool dev_mode = false;            // offers /reset_prefix_cache

  bool log_stats = true;  // the throughput line
  std::chrono::milliseconds stats_interval = std::chrono::seconds(10);
  int shutdown_timeout_seconds = 0;  // how long open requests may go on after SIGTERM
  HttpLimits limits;

  const std::string& served_name() const { return model_names.empty() ? model : model_names.front(); }
};

}  // namespace quire
