#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "frontend/generation.h"

namespace quire {

enum class Route : uint8_t { completions, chat };

// What the server's flags add to every reply.
struct ReplyConfig {
  bool prompt_tokens_details = false;       // report `usage.prompt_tokens_details.cached_tokens`
  bool force_include_usage = false;         // every chunk of a stream has the usage, and so has a last one
  bool return_tokens_as_token_ids = false;  // unless the request says otherwise
  std::string response_role = "assistant";
};

// How a client wants its reply written.
struct ReplyOptions {
  Route route = Route::completions;
  int n = 1;
  std::optional<int> logprobs;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool return_token_ids = false;
  bool tokens_as_token_ids = false;
};

struct ApiRequest {
  std::string model;  // empty if not named
  std::string request_id;
  GenerationRequest generation;
  ReplyOptions reply;
};

// The body is not JSON, or a field has the wrong type. vLLM gives these another error type than values out of range.
class MalformedRequest : public RequestError {
 public:
  using RequestError::RequestError;
};

// Throws RequestError, also for a field that would change the result and is not supported. Unknown fields are ignored.
ApiRequest parse_request(Route route, std::string_view body);

}  // namespace quire
