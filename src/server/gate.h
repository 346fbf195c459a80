#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "server/http.h"
#include "server/server_config.h"

namespace quire {

// What stands between a request's header and its route: the root path, CORS, the API key and the request id.
class Gate {
 public:
  // `config` must outlive it.
  explicit Gate(const ServerConfig& config);

  // From any thread. Takes the root path off the request's.
  Screening screen(HttpRequest& request) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest digest(std::string_view key);
  bool is_key(std::string_view key) const;
  bool may_pass(const HttpRequest& request) const;
  void apply_cors(const HttpRequest& request, Screening& screening) const;

  const ServerConfig& config_;
  std::string root_;  // with a slash before it and none after, or empty
  std::vector<Digest> keys_;
};

// 16 hex digits.
std::string random_id();

}  // namespace quire
