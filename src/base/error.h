#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace quire {

// Anything that Quire refuses or cannot do. The message is for the user: it names the cause and, if there is one, the
// remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A fault in one request. The client gets a 400, and nothing else is affected.
class RequestError : public Error {
 public:
  explicit RequestError(const std::string& message, std::string param = {})
      : Error(message), param_(std::move(param)) {}

  // The request field at fault, or empty.
  const std::string& param() const { return param_; }

 private:
  std::string param_;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

[[noreturn]] void fail_check(const char* condition, const char* file, int line);

}  // namespace quire

// An invariant of Quire's own, checked in every build. Never for user input: that gets a message from `fail`.
#define QUIRE_CHECK(condition) ((condition) ? void() : ::quire::fail_check(#condition, __FILE__, __LINE__))
