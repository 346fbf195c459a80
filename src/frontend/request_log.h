#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "frontend/generation.h"
#include "frontend/request_builder.h"

// What --enable-log-requests and --enable-log-outputs write. A user's text is quoted and escaped, so it cannot pass for
// a line of the log, and is cut to `max_length` characters.
namespace quire {

void log_request(std::string_view id, const BuiltRequests& built, const Tokenizer& tokenizer,
                 std::optional<int> max_length);

// Gathers each choice of one request, and logs it when it has finished.
class OutputLog {
 public:
  OutputLog(std::string id, std::optional<int> max_length) : id_(std::move(id)), max_length_(max_length) {}

  void add(const Delta& delta);

 private:
  std::string id_;
  std::optional<int> max_length_;
  std::map<int, std::string> texts_;
};

}  // namespace quire
