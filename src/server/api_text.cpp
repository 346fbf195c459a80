// /tokenize, /detokenize and /invocations.

#include <utility>
#include <variant>

#include "server/api.h"
#include "server/api_reply.h"
#include "server/json_fields.h"
#include "server/json_text.h"
#include "text/tokenizer.h"

namespace quire {
namespace {

// Sends what `write` makes of a result, or else the failure.
template <class T, class Write>
auto answer(const Api::ReplyPtr& reply, Write write) {
  return [reply, write = std::move(write)](const Outcome<T>& outcome) {
    const Failure* failure = std::get_if<Failure>(&outcome);
    if (!failure) return reply->send(200, write(std::get<T>(outcome)));
    const auto [status, type] = status_and_type(*failure);
    reply->send(status, error_json(status, type, failure->message, failure->param));
  };
}

std::string spellings(const Tokenizer& tokenizer, const std::vector<Token>& tokens) {
  std::string items;
  for (const Token token : tokens) append_json_string(next_item(items), tokenizer.spelling(token));
  return "[" + items + "]";
}

}  // namespace

void Api::tokenize(const HttpRequest& request, const ReplyPtr& reply) const {
  const auto body = fields::parse_body(request.body);
  check_model(fields::get<std::string>(*body, "model").value_or(""));
  std::optional<std::string> text = fields::get<std::string>(*body, "prompt");
  if (!text && !fields::find(*body, "messages")) fields::malformed("prompt", "given, or else messages");
  const bool spelled = fields::get<bool>(*body, "return_token_strs").value_or(false);
  const auto write = [&frontend = frontend_, spelled](const std::vector<Token>& tokens) {
    std::string ids;
    append_items(ids, tokens);
    return fmt::format(R"({{"count":{},"max_model_len":{},"tokens":[{}],"token_strs":{}}})", tokens.size(),
                       frontend.engine().capacity().model_len, ids,
                       spelled ? spellings(frontend.tokenizer(), tokens) : "null");
  };
  Prompt prompt = text ? Prompt(std::move(*text)) : Prompt(read_conversation(body));
  frontend_.tokenize(std::move(prompt), fields::get<bool>(*body, "add_special_tokens"),
                     answer<std::vector<Token>>(reply, write));
}

void Api::detokenize(const HttpRequest& request, const ReplyPtr& reply) const {
  const auto body = fields::parse_body(request.body);
  check_model(fields::get<std::string>(*body, "model").value_or(""));
  if (!fields::find(*body, "tokens")) fields::malformed("tokens", "given");
  const auto write = [](const std::string& text) { return fmt::format(R"({{"prompt":{}}})", json_string(text)); };
  frontend_.detokenize(fields::get_list<Token>(*body, "tokens"), answer<std::string>(reply, write));
}

// SageMaker's one route for every kind of request.
void Api::invocations(const HttpRequest& request, const ReplyPtr& reply) const {
  const bool is_chat = fields::find(*fields::parse_body(request.body), "messages") != nullptr;
  generate(is_chat ? Route::chat : Route::completions, request, reply);
}

}  // namespace quire
