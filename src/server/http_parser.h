#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/http.h"

namespace quire::http {

struct Refusal {
  int status = 0;
  std::string message;

  std::string json() const;
};

// "Not Found" for 404.
std::string_view reason_phrase(int status);

// Reads one request as its bytes arrive.
class RequestParser {
 public:
  explicit RequestParser(const HttpLimits& limits);
  ~RequestParser();

  // Both remove what they have read from `input`. Call the second once the header is whole.
  std::optional<Refusal> read_header(std::string& input);
  std::optional<Refusal> read_body(std::string& input);

  bool has_header() const;
  bool done() const;

  // These need the header.
  HttpRequest& request();
  bool is_http_1_1() const;
  bool wants_keep_alive() const;
  bool expects_continue() const;

 private:
  class Reader;
  std::unique_ptr<Reader> reader_;
};

}  // namespace quire::http
