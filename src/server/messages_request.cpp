#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "server/api.h"
#include "server/block_writer.h"
#include "server/chat_form.h"
#include "server/messages.h"

namespace quire {
namespace {

using namespace fields;

// Claude Code puts it first in its system prompt. It differs with each request, and would defeat the prefix cache.
constexpr std::string_view kBillingLine = "x-anthropic-billing-header";

std::string text_of_block(const Json& block) {
  const auto type = require<std::string>(block, "type");
  if (type == "tool_reference") return require<std::string>(block, "tool_name");
  if (type != "text") refuse_type("Content blocks", type, "messages");
  return require<std::string>(block, "text");
}

// A string is short for one text block.
template <class Read>
void read_blocks(const Json& object, const char* name, const Read& read) {
  const Json* content = find(object, name);
  if (content && content->is_array()) return read_each(*content, name, read);
  read(Json{{"type", "text"}, {"text", require<std::string>(object, name)}});
}

void read_system(const Json& object, const char* name, ChatMessages& chat) {
  std::string joined;
  read_blocks(object, name, [&](const Json& block) {
    const std::string text = text_of_block(block);
    const size_t start = text.starts_with(kBillingLine) ? text.find('\n') : 0;
    if (start != std::string::npos) joined.append(text, start == 0 ? 0 : start + 1);
  });
  chat.system(joined);
}

void add_line(std::optional<std::string>& text, const Json& block) {
  (text ? * text += '\n' : text.emplace()) += text_of_block(block);
}

// Results come before the user's text, as templates need them to follow their calls.
void read_user(const Json& message, ChatMessages& chat) {
  std::optional<std::string> text;
  read_blocks(message, "content", [&](const Json& block) {
    if (get<std::string>(block, "type") != "tool_result") return add_line(text, block);
    std::optional<std::string> result;
    if (find(block, "content")) read_blocks(block, "content", [&](const Json& part) { add_line(result, part); });
    chat.result(require<std::string>(block, "tool_use_id"), std::move(result).value_or(""));
  });
  if (text) chat.user(std::move(*text));
}

void read_assistant(const Json& message, ChatMessages& chat) {
  read_blocks(message, "content", [&](const Json& block) {
    const auto type = require<std::string>(block, "type");
    if (type == "thinking") return chat.reasoning(require<std::string>(block, "thinking"));
    if (type == "redacted_thinking") return;  // only its author can read it
    if (type != "tool_use") return chat.answer(text_of_block(block));
    const Json* input = find(block, "input", Json::value_t::object);
    chat.call(require<std::string>(block, "id"), require<std::string>(block, "name"), input ? *input : Json::object());
  });
}

void rewrite_messages(Json& body) {
  ChatMessages chat;
  if (find(body, "system")) read_system(body, "system", chat);
  const Json* messages = find(body, "messages", Json::value_t::array);
  if (!messages || messages->empty()) malformed("messages", "a list of at least one message");
  read_each(*messages, "messages", [&](const Json& message) {
    const auto role = require<std::string>(message, "role");
    if (role == "user") return read_user(message, chat);
    if (role == "assistant") return read_assistant(message, chat);
    if (role != "system") malformed("role", "user, assistant or system");
    read_system(message, "content", chat);
  });
  chat.move_to(body, true);
}

void rewrite_tools(Json& body) {
  if (const Json* given = find(body, "tools", Json::value_t::array)) {
    Json tools = Json::array();
    read_each(*given, "tools", [&](const Json& tool) {
      const std::string type = get<std::string>(tool, "type").value_or("custom");
      if (type != "custom") refuse_type("Tools", type, "tools");
      if (!find(tool, "input_schema")) malformed("input_schema", "given");
      tools.push_back(chat_tool(tool, "input_schema"));
    });
    body["tools"] = std::move(tools);
  }
  const Json* choice = find(body, "tool_choice", Json::value_t::object);
  if (!choice) return;
  const std::string type = get<std::string>(*choice, "type").value_or("");
  if (type != "auto" && type != "any" && type != "tool" && type != "none") {
    malformed("tool_choice", "of the type auto, any, tool or none");
  }
  const bool single = get<bool>(*choice, "disable_parallel_tool_use").value_or(false);
  body["tool_choice"] = type == "tool" ? named_tool_choice(*choice) : Json(type == "any" ? "required" : type);
  body["parallel_tool_calls"] = !single;
}

void rewrite_output_config(Json& body) {
  const Json* given = find(body, "output_config", Json::value_t::object);
  if (!given) return;
  const Json config = *given;  // `body` moves its members as it grows
  if (const auto effort = get<std::string>(config, "effort")) body["reasoning_effort"] = *effort;
  if (const Json* format = find(config, "format", Json::value_t::object))
    body["response_format"] = schema_format(*format);
}

void rewrite_thinking(Json& body) {
  const Json* thinking = find(body, "thinking", Json::value_t::object);
  if (!thinking) return;
  const std::string type = get<std::string>(*thinking, "type").value_or("");
  if (type == "disabled" || type == "between_tools") {
    body["reasoning_effort"] = "none";
  } else if (type == "enabled") {
    body["thinking_token_budget"] = require<int>(*thinking, "budget_tokens");
    find(body, "chat_template_kwargs", Json::value_t::object);  // checks its type
    body["chat_template_kwargs"].emplace("enable_thinking", true);
  } else if (type != "adaptive") {
    malformed("thinking", "of the type enabled, disabled, adaptive or between_tools");
  }
}

// No edit is built, so only the one that keeps everything passes. Claude Code sends it with each request.
void check_context_edits(const Json& body) {
  const Json* management = find(body, "context_management", Json::value_t::object);
  const Json* edits = management ? find(*management, "edits", Json::value_t::array) : nullptr;
  if (!edits) return;
  read_each(*edits, "context_management.edits", [](const Json& edit) {
    const auto type = require<std::string>(edit, "type");
    const Json* keep = find(edit, "keep");
    const bool keeps_all = keep && (keep->is_object() ? get<std::string>(*keep, "type") == "all" : *keep == "all");
    if (!type.starts_with("clear_thinking") || !keeps_all) refuse_type("Edits", type, "context_management");
  });
}

ApiRequest read_request(const HttpRequest& request, const ReplyConfig& config) {
  const std::shared_ptr<Json> json = parse_body(request.body);
  Json& body = *json;
  refuse_fields(body, {"container", "mcp_servers", "output_format"});
  check_context_edits(body);
  rewrite_messages(body);
  rewrite_tools(body);
  rewrite_output_config(body);
  rewrite_thinking(body);
  if (find(body, "stop_sequences")) body["stop"] = get_list<std::string>(body, "stop_sequences");
  return read_chat_form(request, json, config);
}

}  // namespace

// The parser would take a zero byte for the end of the text.
bool is_json_object(std::string_view text) {
  const size_t start = text.find_first_not_of(" \t\r\n");
  return start != text.npos && text[start] == '{' && text.find('\0') == text.npos && Json::accept(text);
}

void Api::messages(const HttpRequest& request, const ReplyPtr& reply) const {
  ApiRequest parsed = read_request(request, config_.reply);
  check_model(parsed.model);
  if (!parsed.generation.max_tokens) malformed("max_tokens", "given");
  parsed.generation.id = request_id(request, parsed.request_id);
  auto writer = make_messages_writer(reply, std::move(parsed.reply), parsed.generation.id, config_.served_name());
  start(request, std::move(parsed.generation), std::move(writer), reply);
}

void Api::count_message_tokens(const HttpRequest& request, const ReplyPtr& reply) const {
  ApiRequest parsed = read_request(request, config_.reply);
  check_model(parsed.model);
  frontend_.tokenize(std::move(parsed.generation.prompts.front()), parsed.generation.add_special_tokens,
                     [reply](const Outcome<std::vector<Token>>& outcome) {
                       if (const auto* tokens = std::get_if<std::vector<Token>>(&outcome)) {
                         return reply->send(200, fmt::format(R"({{"input_tokens":{}}})", tokens->size()));
                       }
                       const auto& failure = std::get<Failure>(outcome);
                       const int status = status_and_type(failure).first;
                       reply->send(status, messages_error_json(status, {}, failure.message, {}));
                     });
}

}  // namespace quire
