#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "frontend/generation.h"
#include "server/api_request.h"
#include "server/http.h"

// OpenAI's Responses API as a form of the chat route. Nothing is stored.
namespace quire {

// A tool as the client knows it. The model knows only functions with plain names.
struct ClientTool {
  std::string name;
  std::string group;    // its namespace, or empty
  bool custom = false;  // takes free text, which the model writes as a function's one argument

  std::string model_name() const { return group.empty() ? name : group + "__" + name; }
};

using ClientTools = std::map<std::string, ClientTool, std::less<>>;  // by `model_name`

// The text in the arguments of a custom tool's call, or all of them if they have another shape. Defined beside the
// request's reader, which has the JSON library.
std::string custom_input(const std::string& arguments);

// `settings` is what the response object repeats of the request: JSON members, each after a comma.
std::shared_ptr<Listener> make_responses_writer(std::shared_ptr<HttpReply> http, ReplyOptions options,
                                                std::string_view request_id, std::string_view model,
                                                std::string_view settings, ClientTools tools);

}  // namespace quire
