#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "checkpoint/hub/url.h"

namespace quire::checkpoint {

// The other side did not deliver, so a cached copy may stand in.
class Unavailable : public Error {
 public:
  using Error::Error;
};

// The same, where another try may succeed.
class Interrupted : public Unavailable {
 public:
  explicit Interrupted(const std::string& message, std::chrono::seconds retry_after = {})
      : Unavailable(message), retry_after_(retry_after) {}

  // The pause that the server asked for.
  std::chrono::seconds retry_after() const { return retry_after_; }

 private:
  std::chrono::seconds retry_after_;
};

struct HttpRequest {
  Url url;
  bool head = false;  // or else GET, or POST if there is a body
  std::vector<std::pair<std::string, std::string>> headers;
  std::chrono::milliseconds timeout{10'000};  // of each wait, not of the whole
  std::string body;
};

// One request on a connection of its own, through the environment's proxy. Certificates are always verified, against
// the system's or those of SSL_CERT_FILE and SSL_CERT_DIR. Follows no redirect.
class HttpResponse {
 public:
  // Returns once the headers have come.
  explicit HttpResponse(const HttpRequest& request);
  HttpResponse(HttpResponse&&) noexcept;
  ~HttpResponse();

  int status() const;
  std::string header(std::string_view name) const;  // empty if absent

  // The next part of the body; 0 at its end.
  size_t read(std::span<char> buffer);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The value of an Authorization header for "user:password".
std::string basic_authorization(std::string_view credentials);

}  // namespace quire::checkpoint
