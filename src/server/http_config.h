#pragma once

#include <chrono>
#include <cstddef>
#include <string>

namespace quire {

// Paths of PEM files. With a `certfile` the server speaks only HTTPS.
struct TlsConfig {
  std::string certfile;
  std::string keyfile;   // empty if `certfile` holds the key too
  std::string ca_certs;  // who may sign a client's certificate
  int cert_reqs = 0;     // a client's certificate is 0: not asked for, 1: checked if given, 2: required
  std::string ciphers;   // OpenSSL's list, for TLS 1.2
};

// docs/operations.md lists these.
struct HttpLimits {
  size_t header_bytes = size_t{64} << 10;
  size_t header_count = 256;
  size_t body_bytes = size_t{32} << 20;
  size_t total_body_bytes = size_t{1} << 30;  // of all the requests that are arriving or being answered
  size_t unread_bytes = size_t{16} << 20;     // of one stream's events that its socket has not taken
  size_t total_unread_bytes = size_t{1} << 30;
  size_t connections = 65'536;  // or fewer, if the limit on open files is lower

  // For a whole header to arrive, and for any pause in a body or in reading a reply.
  std::chrono::milliseconds stall = std::chrono::seconds(60);
  size_t body_bytes_per_second = 1024;  // the least mean rate of a body that has taken longer than `stall`
};

}  // namespace quire
