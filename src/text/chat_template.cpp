#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "jinja/template.h"
#include "jinja/unicode.h"
#include "text/json_tree.h"

namespace quire {
namespace {

namespace fs = std::filesystem;
using jinja::Entries;
using jinja::Items;
using jinja::Kind;
using jinja::Value;
using Json = nlohmann::ordered_json;

constexpr int kMaxJsonDepth = 128;

Value to_value(const Json& json, int depth = 0) {
  if (depth > kMaxJsonDepth) fail("JSON is nested more than {} deep", kMaxJsonDepth);
  if (json.is_string()) return Value::string(json.get_ref<const std::string&>());
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_unsigned()) return Value::integer(json.get<uint64_t>());
  if (json.is_number_integer()) return Value::integer(json.get<int64_t>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(to_value(item, depth + 1));
    return Value::list(std::move(items));
  }
  if (!json.is_object()) return {};
  Entries entries;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    entries.emplace_back(Value::string(key), to_value(item, depth + 1));
  }
  return Value::dict(std::move(entries));
}

Value parse_json(std::string_view text, std::string_view what, size_t max_members = kMaxJsonMembers) {
  return to_value(parse_json_tree(text, what, kMaxJsonDepth, max_members));
}

// None if `object` is not a dict or lacks the key.
Value field(const Value& object, std::string_view key) {
  const Value* found = object.is(Kind::dict) ? find(object.entries(), key) : nullptr;
  return found ? *found : Value();
}

void set(Entries& entries, std::string_view key, Value value) { assign(entries, Value::string(key), std::move(value)); }

Value with(const Value& object, std::string_view key, Value value) {
  Entries entries = object.entries();
  set(entries, key, std::move(value));
  return Value::dict(std::move(entries));
}

// ---- A model's files

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || fs::is_directory(path)) fail("cannot read {}", path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

Value read_config(const fs::path& path) {
  if (!fs::exists(path)) return Value::dict({});
  Value config = parse_json(read_file(path), path.string(), SIZE_MAX);
  if (!config.is(Kind::dict)) fail("{} does not hold a JSON object", path.string());
  return config;
}

Entries read_special_tokens(const fs::path& folder, const Value& config) {
  // The separate map is the older form. It wins only over a config of its own age.
  Items sources{read_config(folder / "special_tokens_map.json"), config};
  if (field(config, "added_tokens_decoder").is(Kind::none)) std::swap(sources[0], sources[1]);
  Entries tokens;
  const auto add = [&](const Value& name, const Value& token) {
    const Value text = token.is(Kind::dict) ? field(token, "content") : token;
    if (text.is(Kind::string) || text.is(Kind::none)) assign(tokens, name, text);
  };
  for (const Value& source : sources) {
    for (const auto& [key, value] : source.entries()) {
      if (key.text().ends_with("_token")) add(key, value);
      if (!key.text().ends_with("_special_tokens") || !value.is(Kind::dict)) continue;
      for (const auto& [name, token] : value.entries()) add(name, token);
    }
  }
  std::erase_if(tokens, [](const auto& token) { return token.second.is(Kind::none); });
  return tokens;
}

using Sources = std::map<std::string, std::string>;  // template texts, by name

Sources read_sources(const fs::path& folder, const Value& config) {
  Sources sources;
  if (const fs::path file = folder / "chat_template.jinja"; fs::exists(file)) sources["default"] = read_file(file);
  if (const fs::path more = folder / "additional_chat_templates"; fs::is_directory(more)) {
    for (const fs::directory_entry& entry : fs::directory_iterator(more)) {
      const fs::path& file = entry.path();
      if (file.extension() == ".jinja") sources[file.stem()] = read_file(file);
    }
  }
  if (!sources.empty()) return sources;

  Value inside = field(read_config(folder / "chat_template.json"), "chat_template");
  if (inside.is(Kind::none)) inside = field(config, "chat_template");
  if (inside.is(Kind::dict)) {
    for (const auto& [name, text] : inside.entries()) sources[name.text()] = text.text();
  } else if (inside.is(Kind::list)) {
    for (const Value& entry : inside) sources[field(entry, "name").text()] = field(entry, "template").text();
  } else if (inside.truthy()) {
    sources["default"] = inside.text();
  }
  return sources;
}

std::string read_replacement(const std::string& value, const fs::path& folder, const Value& config) {
  if (std::error_code too_long; fs::exists(value, too_long)) return read_file(value);
  if (value.find_first_of("{}\n") != std::string::npos) return value;
  const Sources own = read_sources(folder, config);
  if (!own.contains(value)) fail("'{}' is not a file, a template, or the name of one of the model's templates", value);
  return own.at(value);
}

// ---- The shape of a message's content

// The kinds of message that templates treat differently.
enum class Turn { system, user, answer, call, result };
constexpr size_t kTurnCount = 5;

Turn turn_of(const Value& message) {
  const std::string role = field(message, "role").text();
  if (role == "system" || role == "developer") return Turn::system;
  if (role == "assistant") return field(message, "tool_calls").truthy() ? Turn::call : Turn::answer;
  return role == "tool" ? Turn::result : Turn::user;
}

// Which forms of content a template reads in one kind of message.
struct Forms {
  bool text = true, parts = false;
};

constexpr std::string_view kTrialText = "QUIRE_TEXT", kTrialExtra = "QUIRE_EXTRA";

Value text_part(const Value& text) {
  return Value::dict({{Value::string("type"), Value::string("text")}, {Value::string("text"), text}});
}

// Whether the text of `content`, and nothing else of it, reaches the prompt from a message of the kind `turn`. The
// other messages hold `filler`.
bool reads(const jinja::Template& program, Entries variables, Turn turn, const Value& content, const Value& filler) {
  static const Value chat = parse_json(
      R"([{"role": "system"}, {"role": "user"}, {"role": "assistant"}, {"role": "user"},
          {"role": "assistant",
           "tool_calls": [{"type": "function", "id": "123456789", "function": {"name": "f", "arguments": {}}}]},
          {"role": "tool", "tool_call_id": "123456789", "name": "f"}])",
      "the trial chat");
  constexpr size_t kEnds[kTurnCount] = {2, 2, 4, 6, 6};  // how much of the chat each kind needs
  Items messages;
  for (size_t i = turn == Turn::system ? 0 : 1; i < kEnds[static_cast<size_t>(turn)]; ++i) {
    const Value& message = chat.items()[i];
    messages.push_back(with(message, "content", turn_of(message) == turn ? content : filler));
  }
  set(variables, "messages", Value::list(std::move(messages)));
  set(variables, "tools", {});
  set(variables, "documents", {});
  set(variables, "add_generation_prompt", Value::boolean(true));
  try {
    const std::string prompt = program.render(variables, {.steps = 1'000'000});
    return prompt.find(kTrialText) != prompt.npos && prompt.find(kTrialExtra) == prompt.npos;
  } catch (const Error&) {
    return false;
  }
}

Forms try_forms(const jinja::Template& program, const Entries& tokens, Turn turn) {
  const Value text = Value::string(kTrialText), filler = Value::string("a");
  const auto is_read = [&](const Value& content) {
    return reads(program, tokens, turn, content, filler) ||
           reads(program, tokens, turn, content, Value::list({text_part(filler)}));
  };
  return {is_read(text), is_read(Value::list({with(text_part(text), "extra", Value::string(kTrialExtra))}))};
}

struct Compiled {
  jinja::Template program;
  std::array<Forms, kTurnCount> forms;

  Compiled(std::string_view source, const Entries& tokens) : program(source) {
    for (size_t i = 0; i < kTurnCount; ++i) forms[i] = try_forms(program, tokens, static_cast<Turn>(i));
  }

  Forms forms_of(const Value& message, ContentFormat format) const {
    if (format != ContentFormat::automatic) return {format == ContentFormat::text, format == ContentFormat::parts};
    const Forms own = forms[static_cast<size_t>(turn_of(message))], user = forms[static_cast<size_t>(Turn::user)];
    if (own.text || own.parts) return own;
    return {.text = user.text, .parts = user.parts && !user.text};  // the trial showed nothing
  }
};

// ---- A request's messages

Value text_of_part(const Value& part) {
  if (part.is(Kind::string)) return part;
  const Value type = field(part, "type");
  if (!type.is(Kind::string)) fail("a content part needs a 'type'");
  const std::string& name = type.text();
  const bool is_text = name == "text" || name == "input_text" || name == "output_text";
  if (!is_text && name != "refusal" && name != "thinking") {
    fail("content parts of type '{}' are not supported: the model reads only text", name);
  }
  Value text = field(part, is_text ? "text" : name);
  if (!text.is(Kind::string)) fail("a content part of type '{}' needs a string in '{}'", name, is_text ? "text" : name);
  return text;
}

// The content keeps its form if the template reads that form.
Value normalize_content(const Value& content, Forms forms) {
  if (content.is(Kind::none)) return normalize_content(Value::string(""), forms);
  if (content.is(Kind::string)) return forms.parts && !forms.text ? Value::list({text_part(content)}) : content;
  if (!content.is(Kind::list)) fail("'content' must be a string or a list of parts");
  if (!content.truthy()) return normalize_content({}, forms);
  Items parts;
  std::string joined;
  for (const Value& part : content) {
    const Value text = text_of_part(part);
    if (!parts.empty()) joined += '\n';
    joined += text.text();
    parts.push_back(text_part(text));
  }
  return forms.parts ? Value::list(std::move(parts)) : Value::string(joined);
}

// The API carries a call's arguments as JSON text; templates expect them parsed.
Value normalize_tool_calls(const Value& calls) {
  if (!calls.is(Kind::list)) fail("'tool_calls' must be a list");
  Items normalized;
  for (const Value& call : calls) {
    const Value function = field(call, "function");
    if (!field(function, "name").is(Kind::string)) fail("a tool call needs a 'function' with a 'name'");
    Value arguments = field(function, "arguments");
    if (arguments.is(Kind::string) && arguments.truthy()) {
      arguments = parse_json(arguments.text(), "a tool call's 'arguments'");
    }
    normalized.push_back(
        with(call, "function", with(function, "arguments", arguments.truthy() ? arguments : Value::dict({}))));
  }
  return Value::list(std::move(normalized));
}

Value normalize_message(const Value& message, const Compiled& compiled, ContentFormat format) {
  if (!field(message, "role").is(Kind::string)) fail("a message must be an object with a 'role'");
  Entries entries = message.entries();
  // Templates ask whether a key is present, not whether it holds anything.
  std::erase_if(entries, [](const auto& entry) {
    return entry.second.is(Kind::none) || (entry.first.text() == "tool_calls" && !entry.second.truthy());
  });
  set(entries, "content", normalize_content(field(message, "content"), compiled.forms_of(message, format)));
  if (const Value* calls = find(entries, "tool_calls")) set(entries, "tool_calls", normalize_tool_calls(*calls));

  // Clients and templates know the reasoning by three names.
  for (const std::string_view name : {"reasoning_content", "thinking", "reasoning"}) {
    const Value reasoning = field(message, name);
    if (reasoning.is(Kind::none)) continue;
    if (!find(entries, "thinking")) entries.emplace(entries.begin(), Value::string("thinking"), reasoning);
    set(entries, "reasoning_content", reasoning);
    break;
  }
  return Value::dict(std::move(entries));
}

Items normalize_messages(const Json& messages, const Compiled& compiled, ContentFormat format) {
  if (!messages.is_array() || messages.empty()) {
    throw RequestError("'messages' must be a list of at least one message", "messages");
  }
  Items normalized;
  try {
    for (const Json& message : messages) normalized.push_back(normalize_message(to_value(message), compiled, format));
  } catch (const Error& error) {
    throw RequestError(fmt::format("messages[{}]: {}", normalized.size(), error.what()), "messages");
  }
  return normalized;
}

// None if the request does not have it. A list must hold objects.
Value read_option(const Json* json, Kind kind, const std::string& name) {
  try {
    Value value = json ? to_value(*json) : Value();
    if (value.is(Kind::none)) return value;
    if (!value.is(kind)) fail("expected {}", kind == Kind::list ? "a list of objects" : "an object");
    if (kind == Kind::list && !std::ranges::all_of(value, [](const Value& item) { return item.is(Kind::dict); })) {
      fail("expected a list of objects");
    }
    return value;
  } catch (const Error& error) {
    throw RequestError(fmt::format("{}: {}", name, error.what()), name);
  }
}

// ---- Leaving the last message open: a tag is put after its text, and the prompt is cut there

// Its last space shows whether the template trims the content.
constexpr std::string_view kEndTag = "CONTINUE_FINAL_MESSAGE_TAG ";

// Returns the text that is to be continued.
std::string tag_end(Value& message) {
  const Value content = field(message, "content");
  Items parts = content.is(Kind::list) ? content.items() : Items{text_part(content)};
  std::string text = field(parts.back(), "text").text();
  const Value tagged = Value::string(text + std::string(kEndTag));
  parts.back() = text_part(tagged);
  message = with(message, "content", content.is(Kind::list) ? Value::list(std::move(parts)) : tagged);
  return text;
}

std::string_view cut_at_tag(std::string_view prompt, std::string_view continued) {
  const size_t tag = prompt.rfind(jinja::strip(kEndTag));
  if (tag == prompt.npos || prompt.find(jinja::strip(continued)) == prompt.npos) {
    throw RequestError("the final message cannot be continued, because the chat template drops or changes its text",
                       "continue_final_message");
  }
  return prompt.substr(tag).starts_with(kEndTag) ? prompt.substr(0, tag) : jinja::strip_right(prompt.substr(0, tag));
}

constexpr std::string_view kRemedy = "start the server with --chat-template to give it one";

}  // namespace

struct ChatTemplate::Parts {
  Entries special_tokens;
  std::optional<Compiled> standard, tool_use;
  std::string fault = "the model has no chat template";  // why `standard` is empty
};

ChatTemplate ChatTemplate::load(const fs::path& folder, const std::optional<std::string>& replacement) {
  const auto parts = std::make_shared<Parts>();
  const Value config = read_config(folder / "tokenizer_config.json");
  parts->special_tokens = read_special_tokens(folder, config);
  try {
    const Sources sources = replacement ? Sources{{"default", read_replacement(*replacement, folder, config)}}
                                        : read_sources(folder, config);
    if (sources.contains("tool_use")) parts->tool_use.emplace(sources.at("tool_use"), parts->special_tokens);
    if (sources.contains("default")) {
      parts->standard.emplace(sources.at("default"), parts->special_tokens);
    } else if (!sources.empty()) {
      parts->fault = "the model has no chat template named 'default'";
    }
  } catch (const Error& error) {
    if (replacement) fail("--chat-template: {}", error.what());
    parts->fault = fmt::format("the model's chat template cannot be used: {}", error.what());
    log::warning("{}; {}", parts->fault, kRemedy);
  }
  ChatTemplate result;
  result.parts_ = parts;
  return result;
}

std::string ChatTemplate::render(const Json& messages, const ChatOptions& options) const {
  static const Parts absent{};
  const Parts& parts = parts_ ? *parts_ : absent;
  if (options.continue_final_message && options.add_generation_prompt) {
    throw RequestError("continue_final_message and add_generation_prompt cannot both be true",
                       "continue_final_message");
  }
  Entries variables = parts.special_tokens;
  set(variables, "tools", read_option(options.tools, Kind::list, "tools"));
  set(variables, "documents", read_option(options.documents, Kind::list, "documents"));
  set(variables, "add_generation_prompt", Value::boolean(options.add_generation_prompt));
  if (const Value kwargs = read_option(options.kwargs, Kind::dict, "chat_template_kwargs"); kwargs.truthy()) {
    for (const auto& [key, value] : kwargs.entries()) {
      if (key.text() == "messages" || key.text() == "chat_template" || key.text() == "continue_final_message") {
        throw RequestError(fmt::format("chat_template_kwargs cannot set '{}'", key.text()), "chat_template_kwargs");
      }
      assign(variables, key, value);
    }
  }

  std::optional<Compiled> own;
  try {
    if (options.source) own.emplace(*options.source, parts.special_tokens);
  } catch (const Error& error) {
    throw RequestError(fmt::format("chat_template: {}", error.what()), "chat_template");
  }
  const auto& loaded = parts.tool_use && !find(variables, "tools")->is(Kind::none) ? parts.tool_use : parts.standard;
  const auto& compiled = own ? own : loaded;
  if (!compiled) throw RequestError(fmt::format("{}; {}", parts.fault, kRemedy));
  Items chat = normalize_messages(messages, *compiled, options.content_format);
  const std::string continued = options.continue_final_message ? tag_end(chat.back()) : "";
  set(variables, "messages", Value::list(std::move(chat)));

  std::string prompt;
  try {
    prompt = compiled->program.render(variables);
  } catch (const Error& error) {
    throw RequestError(fmt::format("the chat template, {}", error.what()), "messages");
  }
  if (options.continue_final_message) prompt.resize(cut_at_tag(prompt, continued).size());
  return prompt;
}

}  // namespace quire
