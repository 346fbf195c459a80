#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "frontend/generation.h"
#include "server/api_request.h"
#include "server/http.h"

// OpenAI's Responses API as a form of the chat route. Nothing is stored.
namespace quire {

// `settings` is what the response object repeats of the request: JSON members, each after a comma.
std::shared_ptr<Listener> make_responses_writer(std::shared_ptr<HttpReply> http, ReplyOptions options,
                                                std::string_view request_id, std::string_view model,
                                                std::string_view settings);

}  // namespace quire
