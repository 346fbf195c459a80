#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace quire::checkpoint {

struct Url {
  bool tls = false;
  std::string credentials;  // "user:password", decoded; never shown
  std::string host;         // an IPv6 address has no brackets
  std::string port;
  std::string target;  // the path and the query

  // Empty unless `text` is an http or https URL.
  static std::optional<Url> parse(std::string_view text);

  // Where a Location header leads from here.
  std::optional<Url> follow(std::string_view location) const;

  std::string authority(bool always_port = false) const;  // "example.org:8080"
  std::string origin() const;                             // "https://example.org:8080"

  // From HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY, in either case.
  std::optional<Url> proxy() const;
};

// Escapes all but letters, digits, "-._~" and `keep`.
std::string percent_encode(std::string_view text, std::string_view keep = {});

}  // namespace quire::checkpoint
