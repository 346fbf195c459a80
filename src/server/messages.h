#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "frontend/generation.h"
#include "server/api_request.h"
#include "server/http.h"

// Anthropic's Messages API as a form of the chat route.
namespace quire {

std::shared_ptr<Listener> make_messages_writer(std::shared_ptr<HttpReply> http, ReplyOptions options,
                                               std::string_view request_id, std::string_view model);

// As `error_json`, in Anthropic's shape: the type follows from the status, and there is no place for `param`.
std::string messages_error_json(int status, std::string_view type, std::string_view message, std::string_view param);

// Defined beside the request's reader, which has the JSON library.
bool is_json_object(std::string_view text);

}  // namespace quire
