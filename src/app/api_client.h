#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/function_ref.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/json.h"

namespace quire {

// The server answered, with another status than 200.
class Refused : public Error {
 public:
  Refused(const std::string& message, int status) : Error(message), status_(status) {}

  int status() const { return status_; }

 private:
  int status_;
};

// Calls any OpenAI-compatible server. Immutable, so any thread may use it.
class ApiClient {
 public:
  using Headers = std::vector<std::pair<std::string, std::string>>;

  // Routes are under `base`. An Authorization among `headers` beats the URL's credentials, which beat `api_key`.
  ApiClient(checkpoint::Url base, const std::string& api_key, Headers headers = {});

  // Without a body it is a GET.
  checkpoint::Json call(std::string_view route, std::string body = {}) const;

  // Hands on each event of a streamed reply as it comes. Throws if the stream holds an error or breaks off.
  void stream(std::string_view route, std::string body, FunctionRef<void(const checkpoint::Json&)> take) const;

 private:
  checkpoint::HttpResponse send(std::string_view route, std::string body) const;

  checkpoint::Url base_;
  Headers headers_;
};

}  // namespace quire
