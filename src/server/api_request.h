#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <memory>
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
  std::optional<int> logprobs;  // how many of the likeliest tokens to list; -1 is all that come
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool echo = false;
  bool return_token_ids = false;
  bool return_prompt_text = false;
  bool tokens_as_token_ids = false;
  bool report_cached = false;  // the prefix cache's count, in the usage

  // For a chat.
  bool include_reasoning = true;
  bool has_tools = false;
  std::string role;
  std::string echoed_message;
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
ApiRequest parse_request(Route route, std::string_view body, const ReplyConfig& config);

// Parts of `parse_request`, for other routes. The first leaves out the prompts, `logprobs` and `echo`.
GenerationRequest read_common_fields(const nlohmann::ordered_json& body);
Conversation read_conversation(const std::shared_ptr<nlohmann::ordered_json>& json);

// The value of X-Vllm-Priority, which outranks the body's. As in vLLM, one that is no integer is ignored.
std::optional<int> parse_priority_header(std::string_view value);

}  // namespace quire
