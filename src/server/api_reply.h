#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "frontend/generation.h"
#include "server/api_request.h"
#include "server/http.h"

namespace quire {

// The HTTP status of a failure, and its error type in OpenAI's shape.
std::pair<int, std::string_view> status_and_type(const Failure& failure);

// Writes a generation to `http` in the OpenAI shapes, streamed or whole.
std::shared_ptr<Listener> make_reply_writer(std::shared_ptr<HttpReply> http, ReplyOptions options,
                                            std::string_view request_id, std::string_view model);

}  // namespace quire
