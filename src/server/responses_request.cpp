#include <algorithm>
#include <array>
#include <utility>

#include "server/api.h"
#include "server/chat_form.h"
#include "server/json_text.h"
#include "server/responses.h"

namespace quire {
namespace {

using namespace fields;

constexpr size_t kMaxNamespace = 128;  // each of its members gets a copy of the name

// The fields that a response repeats, with their defaults as JSON.
constexpr auto kRepeated = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"instructions", "null"},
    {"max_output_tokens", "null"},
    {"max_tool_calls", "null"},
    {"metadata", "null"},
    {"parallel_tool_calls", "true"},
    {"prompt_cache_key", "null"},
    {"reasoning", "null"},
    {"safety_identifier", "null"},
    {"service_tier", R"("auto")"},
    {"temperature", "null"},
    {"text", "null"},
    {"tool_choice", R"("auto")"},
    {"tools", "[]"},
    {"top_logprobs", "0"},
    {"top_p", "null"},
    {"truncation", R"("disabled")"},
    {"user", "null"},
});

// Only ASCII, as some clients end an event at Unicode's line breaks.
std::string settings_of(const Json& body) {
  std::string settings = R"(,"background":false,"store":false,"previous_response_id":null)";
  for (const auto& [name, absent] : kRepeated) {
    const Json* value = find(body, name);
    append_format(settings, R"(,"{}":{})", name, value ? value->dump(-1, ' ', true) : std::string(absent));
  }
  return settings;
}

// A string, or a list of parts that hold text.
std::string text_of(const Json& item, std::string_view name) {
  const Json* content = find(item, name);
  if (!content || !content->is_array()) return require<std::string>(item, name);
  std::string text;
  for (const Json& part : *content) {
    const auto type = require<std::string>(part, "type");
    if (type != "text" && type != "refusal" && !type.ends_with("_text")) refuse_type("Content parts", type, "input");
    if (&part != &content->front()) text += '\n';
    text += require<std::string>(part, type == "refusal" ? "refusal" : "text");
  }
  return text;
}

void read_message(const Json& item, ChatMessages& chat) {
  const auto role = require<std::string>(item, "role");
  if (role == "user") return chat.user(text_of(item, "content"));
  if (role == "assistant") return chat.answer(text_of(item, "content"));
  if (role != "system" && role != "developer") malformed("role", "user, assistant, system or developer");
  chat.system(text_of(item, "content"));
}

void read_reasoning(const Json& item, ChatMessages& chat) {
  for (const char* name : {"content", "summary"}) {
    if (const Json* parts = find(item, name); parts && !parts->empty()) return chat.reasoning(text_of(item, name));
  }
  refuse_fields(item, {"encrypted_content"});
}

// Of a call or a tool choice.
std::string model_name_in(const Json& object) {
  return ClientTool{require<std::string>(object, "name"), get<std::string>(object, "namespace").value_or("")}
      .model_name();
}

void read_item(const Json& item, ChatMessages& chat) {
  const std::string type = get<std::string>(item, "type").value_or("message");
  if (type == "message") return read_message(item, chat);
  if (type == "reasoning") return read_reasoning(item, chat);
  if (type == "function_call_output" || type == "custom_tool_call_output")
    return chat.result(require<std::string>(item, "call_id"), text_of(item, "output"));
  if (type != "function_call" && type != "custom_tool_call") refuse_type("Items", type, "input");
  chat.call(require<std::string>(item, "call_id"), model_name_in(item),
            type == "function_call" ? Json(require<std::string>(item, "arguments"))
                                    : Json{{"input", require<std::string>(item, "input")}});
}

void rewrite_input(Json& body) {
  ChatMessages chat;
  chat.system(get<std::string>(body, "instructions").value_or(""));
  bool unfinished = false;
  if (const Json* input = find(body, "input"); input && input->is_array()) {
    read_each(*input, "input", [&](const Json& item) {
      read_item(item, chat);
      const auto status = get<std::string>(item, "status");
      unfinished = status == "incomplete" || status == "in_progress";
    });
  } else {
    chat.user(require<std::string>(body, "input"));
  }
  body.erase("input");
  chat.move_to(body, unfinished);
}

// A tool that the server would run. As in vLLM, the model is not shown it: agents offer these without being asked to.
bool is_built_in(std::string_view type) {
  constexpr std::array kTypes{"code_interpreter", "file_search", "image_generation", "mcp"};
  return type.starts_with("web_search") || std::ranges::count(kTypes, type) > 0;
}

// Appends the function that the model is shown for `tool`.
void add_tool(const Json& tool, const std::string& group, Json& functions, ClientTools& tools) {
  const auto type = require<std::string>(tool, "type");
  if (type != "function" && type != "custom") refuse_type("Tools", type, "tools");
  const ClientTool own{require<std::string>(tool, "name"), group, type == "custom"};
  const auto [entry, added] = tools.emplace(own.model_name(), own);
  if (!added && (entry->second.group != group || entry->second.custom != own.custom)) {
    throw RequestError(fmt::format("Two tools would have the name '{}'.", entry->first));
  }
  Json shown = chat_tool(tool, "parameters");
  shown["function"]["name"] = entry->first;
  if (own.custom) {
    if (const Json* format = find(tool, "format", Json::value_t::object)) {
      const auto kind = require<std::string>(*format, "type");
      if (kind != "text") refuse_type("Tool formats", kind, "tools");
    }
    shown["function"]["parameters"] = Json::parse(
        R"({"type":"object","properties":{"input":{"type":"string","description":"The tool's input, as free text."}},)"
        R"("required":["input"],"additionalProperties":false})");
  }
  functions.push_back(std::move(shown));
}

// A choice may leave out the namespace of a tool whose name no other has.
std::string chosen_name(const Json& choice, const ClientTools& tools) {
  std::string name = model_name_in(choice);
  const auto has_name = [&](const auto& entry) { return entry.second.name == name; };
  if (tools.contains(name) || std::ranges::count_if(tools, has_name) != 1) return name;
  return std::ranges::find_if(tools, has_name)->first;
}

ClientTools rewrite_tools(Json& body) {
  ClientTools tools;
  if (const Json* given = find(body, "tools", Json::value_t::array)) {
    Json functions = Json::array();
    read_each(*given, "tools", [&](const Json& tool) {
      const auto type = require<std::string>(tool, "type");
      if (is_built_in(type)) return;
      if (type != "namespace") return add_tool(tool, "", functions, tools);
      const auto group = require<std::string>(tool, "name");
      if (group.size() > kMaxNamespace) malformed("name", fmt::format("at most {} bytes long", kMaxNamespace));
      const Json* members = find(tool, "tools", Json::value_t::array);
      if (!members) malformed("tools", "given");
      read_each(*members, "tools", [&](const Json& member) { add_tool(member, group, functions, tools); });
    });
    body["tools"] = std::move(functions);
  }
  if (const Json* choice = find(body, "tool_choice"); choice && choice->is_object()) {
    const auto type = require<std::string>(*choice, "type");
    if (type != "function" && type != "custom") refuse_type("Tool choices", type, "tool_choice");
    body["tool_choice"] = named_tool_choice(Json{{"name", chosen_name(*choice, tools)}});
  }
  return tools;
}

void rewrite_options(Json& body) {
  if (const auto limit = get<int>(body, "max_output_tokens")) body["max_tokens"] = *limit;
  if (const Json* reasoning = find(body, "reasoning", Json::value_t::object)) {
    if (const auto effort = get<std::string>(*reasoning, "effort")) body["reasoning_effort"] = *effort;
  }
  const Json* text = find(body, "text", Json::value_t::object);
  if (const Json* format = text ? find(*text, "format", Json::value_t::object) : nullptr) {
    body["response_format"] =
        require<std::string>(*format, "type") == "json_schema" ? schema_format(*format) : Json(*format);
  }
  const std::string truncation = get<std::string>(body, "truncation").value_or("disabled");
  if (truncation != "auto" && truncation != "disabled") malformed("truncation", R"("auto" or "disabled")");
  if (truncation == "auto") body["truncate_prompt_tokens"] = -1;
}

std::optional<int> read_logprobs(const Json& body) {
  const int top = get<int>(body, "top_logprobs").value_or(0);
  const auto included = get_list<std::string>(body, "include");
  return std::ranges::count(included, "message.output_text.logprobs") > 0 ? std::optional(top) : std::nullopt;
}

void send_not_stored(HttpReply& reply, std::string_view id) {
  const std::string message = fmt::format("Response with id '{}' not found. This server stores no responses.", id);
  reply.send(404, error_json(404, "invalid_request_error", message, "response_id"));
}

}  // namespace

std::string custom_input(const std::string& arguments) {
  if (arguments.find('\0') != std::string::npos) return arguments;  // the parser would stop there
  const auto shallow = [](int depth, Json::parse_event_t, const Json&) { return depth < 2; };  // copies would recurse
  const Json parsed = Json::parse(arguments, shallow, false);
  const auto input = parsed.find("input");
  return input != parsed.end() && input->is_string() ? input->get<std::string>() : arguments;
}

void Api::responses(const HttpRequest& request, const ReplyPtr& reply) const {
  const std::shared_ptr<Json> json = parse_body(request.body);
  Json& body = *json;
  check_model(get<std::string>(body, "model").value_or(""));
  if (get<bool>(body, "background").value_or(false)) {
    return reply->send(400, error_json(400, "invalid_request_error",
                                       "background is not supported: this server stores no responses.", "background"));
  }
  if (const auto id = get<std::string>(body, "previous_response_id")) return send_not_stored(*reply, *id);
  refuse_fields(body, {"conversation", "enable_response_messages", "previous_input_messages", "prompt"});

  const std::string settings = settings_of(body);
  rewrite_input(body);
  ClientTools tools = rewrite_tools(body);
  rewrite_options(body);
  ApiRequest parsed = read_chat_form(request, json, config_.reply);
  parsed.generation.logprobs = parsed.reply.logprobs = read_logprobs(body);
  parsed.generation.id = request_id(request, parsed.request_id);
  auto writer = make_responses_writer(reply, std::move(parsed.reply), parsed.generation.id, config_.served_name(),
                                      settings, std::move(tools));
  start(request, std::move(parsed.generation), std::move(writer), reply);
}

void Api::stored_response(const HttpRequest& request, const ReplyPtr& reply) const {
  const std::string_view rest = std::string_view(request.path).substr(std::string_view("/v1/responses/").size());
  send_not_stored(*reply, rest.substr(0, rest.find('/')));
}

}  // namespace quire
