#pragma once

#include <optional>
#include <string>

namespace quire {

struct ClientOptions {
  bool chat = false;  // or else plain completions
  std::string url = "http://localhost:8000/v1";
  std::string model;  // empty is the server's first
  std::string api_key;
  std::optional<std::string> system_prompt;
  std::optional<int> max_tokens;
  std::optional<std::string> quick;  // the one message; otherwise each line of standard input is one
  bool stats = false;
};

// Streams the replies of any OpenAI-compatible server to standard output.
void run_client(const ClientOptions& options);

}  // namespace quire
