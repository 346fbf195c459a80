#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "server/api_request.h"
#include "server/http.h"
#include "server/json_fields.h"

// For the routes that rewrite their body as a chat's.
namespace quire::fields {

template <class T>
T require(const Json& object, std::string_view name) {
  const Json* value = find(object, name);
  if (!value) malformed(name, "given");
  return convert<T>(*value, name);
}

[[noreturn]] inline void refuse_type(std::string_view what, std::string_view type, std::string param) {
  throw RequestError(fmt::format("{} of type '{}' are not supported.", what, type), std::move(param));
}

inline void refuse_fields(const Json& body, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    const Json* value = find(body, name);
    if (value && *value != false && !value->empty()) {
      throw RequestError(fmt::format("{} is not supported on this route.", name), std::string(name));
    }
  }
}

// Calls `read` on each of a list's items, and puts the item's place before the message of a refusal.
template <class Read>
void read_each(const Json& list, const char* name, const Read& read) {
  for (size_t i = 0; i < list.size(); ++i) {
    try {
      if (!list[i].is_object()) throw RequestError("It must be an object.");
      read(list[i]);
    } catch (const RequestError& error) {
      throw RequestError(fmt::format("{}[{}]: {}", name, i, error.what()), name);
    }
  }
}

// A chat's entry for a function whose schema is under `schema_name`.
inline Json chat_tool(const Json& tool, std::string_view schema_name) {
  Json function{{"name", require<std::string>(tool, "name")}};
  if (const auto description = get<std::string>(tool, "description")) function["description"] = *description;
  if (const Json* schema = find(tool, schema_name, Json::value_t::object)) function["parameters"] = *schema;
  if (const auto strict = get<bool>(tool, "strict")) function["strict"] = *strict;
  return {{"type", "function"}, {"function", std::move(function)}};
}

inline Json named_tool_choice(const Json& choice) {
  return {{"type", "function"}, {"function", {{"name", require<std::string>(choice, "name")}}}};
}

inline Json schema_format(const Json& format) {
  const Json* schema = find(format, "schema");
  if (!schema) malformed("schema", "given in a format of type json_schema");
  return {{"type", "json_schema"}, {"json_schema", {{"schema", *schema}}}};
}

// Gathers a chat's messages. Neighbouring system texts become one message, since many templates take only one, and
// neighbouring reasoning, texts and calls of the assistant become one turn.
class ChatMessages {
 public:
  void system(const std::string& text) {
    if (!text.empty()) join(turn("system")["content"], text, "\n\n");
  }
  void user(std::string text) { messages_.push_back({{"role", "user"}, {"content", std::move(text)}}); }
  void answer(const std::string& text) { join(turn("assistant")["content"], text, "\n"); }
  void reasoning(const std::string& text) { join(turn("assistant")["reasoning"], text, "\n"); }

  void call(std::string id, std::string name, Json arguments) {
    turn("assistant")["tool_calls"].push_back(
        {{"id", std::move(id)},
         {"type", "function"},
         {"function", {{"name", std::move(name)}, {"arguments", std::move(arguments)}}}});
  }

  void result(std::string id, std::string text) {
    messages_.push_back({{"role", "tool"}, {"tool_call_id", std::move(id)}, {"content", std::move(text)}});
  }

  // With `prefill`, a last turn of the assistant's that has text and no calls is left open for the model to continue.
  void move_to(Json& body, bool prefill) {
    if (prefill && ends_with("assistant") && !messages_.back().contains("tool_calls")) {
      if (get<std::string>(messages_.back(), "content").value_or("").empty()) {
        messages_.erase(messages_.size() - 1);
      } else {
        body["continue_final_message"] = true;
        body["add_generation_prompt"] = false;
      }
    }
    body["messages"] = std::move(messages_);
  }

 private:
  bool ends_with(const char* role) const { return !messages_.empty() && messages_.back().at("role") == role; }

  Json& turn(const char* role) {
    if (!ends_with(role)) messages_.push_back({{"role", role}});
    return messages_.back();
  }

  static void join(Json& target, const std::string& text, std::string_view between) {
    if (target.is_null()) target = "";
    auto& joined = target.get_ref<std::string&>();
    if (!joined.empty() && !text.empty()) joined += between;
    joined += text;
  }

  Json messages_ = Json::array();
};

// Reads a body that has been rewritten as a chat's. Its reply is one choice, with no place for a chat's extras.
inline ApiRequest read_chat_form(const HttpRequest& http, const std::shared_ptr<Json>& json,
                                 const ReplyConfig& config) {
  const Json& body = *json;
  refuse_fields(body, {"echo", "logprob_token_ids", "prompt_logprobs", "repetition_detection", "return_token_ids"});
  ApiRequest request{.model = get<std::string>(body, "model").value_or(""),
                     .request_id = get<std::string>(body, "request_id").value_or(""),
                     .generation = read_common_fields(body)};
  if (request.generation.n != 1) throw RequestError("n must be 1 on this route.", "n");
  request.generation.priority =
      parse_priority_header(http.header("x-vllm-priority")).value_or(request.generation.priority);
  Conversation conversation = read_conversation(json);
  conversation.may_move_system = true;
  request.generation.prompts.emplace_back(std::move(conversation));
  request.reply = {.route = Route::chat,
                   .stream = get<bool>(body, "stream").value_or(false),
                   .tokens_as_token_ids = config.return_tokens_as_token_ids,
                   .report_cached = config.prompt_tokens_details,
                   .include_reasoning = request.generation.output.include_reasoning};
  return request;
}

}  // namespace quire::fields
