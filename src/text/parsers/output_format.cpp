#include "text/parsers/output_format.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "text/parsers/tags.h"

namespace quire {
namespace {

using namespace parsers;
using Json = nlohmann::ordered_json;

// Null if it is absent, or `object` is no object.
const Json& member(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

Types type_named(const Json& name) {
  // Schemas written by hand often use Python's names.
  constexpr std::pair<std::string_view, Types> kNames[] = {
      {"string", kString},    {"str", kString},      {"integer", kInteger}, {"int", kInteger}, {"number", kNumber},
      {"float", kNumber},     {"boolean", kBoolean}, {"bool", kBoolean},    {"null", kNull},   {"array", kStructure},
      {"object", kStructure}, {"list", kStructure},  {"dict", kStructure}};
  for (const auto& [known, type] : kNames) {
    if (name.is_string() && name.get_ref<const std::string&>() == known) return type;
  }
  return 0;
}

Types type_of(const Json& value) {
  if (value.is_number()) return value.is_number_integer() ? kInteger : kNumber;
  if (value.is_string()) {
    const auto& choice = value.get_ref<const std::string&>();
    return !choice.empty() && (is_space(choice.front()) || is_space(choice.back())) ? kString : kTrimmed;
  }
  return value.is_boolean() ? kBoolean : value.is_null() ? kNull : kStructure;
}

// Finds the types that the parameters of one tool may have. No part of the schema is read twice.
class TypeFinder {
 public:
  TypeFinder(const Json& root, bool constrained) : root_(root), constrained_(constrained) {
    for (const char* section : {"$defs", "definitions"}) {
      for (const auto& [name, schema] : member(root, section).items()) {
        definitions_[fmt::format("#/{}/{}", section, name)] = &schema;
      }
    }
  }

  void add_parameters(const Json& schema, Tool& tool, int depth = 0) {
    if (depth > kMaxDepth || !searched_.insert(&schema).second) return;
    for (const auto& [key, parameter] : member(schema, "properties").items()) {
      if (const Types found = types(parameter, 0); found != 0) tool.types[key] |= found;
    }
    for (const Json* branch : branches(schema)) add_parameters(*branch, tool, depth + 1);
  }

 private:
  static constexpr int kMaxDepth = 32;

  std::vector<const Json*> branches(const Json& schema) const {
    std::vector<const Json*> found;
    for (const char* list : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& branch : member(schema, list)) found.push_back(&branch);
    }
    if (const Json& target = member(schema, "$ref"); target == "#") {
      found.push_back(&root_);
    } else if (target.is_string()) {
      const auto definition = definitions_.find(target.get_ref<const std::string&>());
      if (definition != definitions_.end()) found.push_back(definition->second);
    }
    return found;
  }

  Types types(const Json& schema, int depth) {
    if (depth > kMaxDepth) return 0;
    if (const auto [known, is_new] = types_.try_emplace(&schema); !is_new) return known->second;
    Types found = 0;
    for (const Json& value : member(schema, "enum")) found |= type_of(value);
    if (schema.contains("const")) found |= type_of(schema["const"]);
    const Types listed = found;
    for (const Json& name : member(schema, "type")) found |= type_named(name);
    if ((listed & (kTrimmed | kString)) == kTrimmed) found &= ~kString;
    // xgrammar lets white space surround these too.
    if (constrained_ && (found & kString) != 0 && (schema.contains("pattern") || schema.contains("format"))) {
      found = (found & ~kString) | kTrimmed;
    }
    if (found == 0) {
      if (schema.contains("properties") || schema.contains("items")) found |= kStructure;
      for (const Json* branch : branches(schema)) found |= types(*branch, depth + 1);
    }
    if (member(schema, "nullable") == true) found |= kNull;
    return types_[&schema] = found;
  }

  const Json& root_;
  bool constrained_;
  std::unordered_map<std::string, const Json*> definitions_;
  std::unordered_map<const Json*, Types> types_;
  std::unordered_set<const Json*> searched_;
};

std::string schema_text(const Json& parameters) {
  if (parameters.empty()) return R"({"type":"object","properties":{},"additionalProperties":false})";
  Json schema = parameters;
  if (!schema.contains("type")) schema["type"] = "object";
  return schema.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Tool read_tool(const Json& listed, size_t index, bool follow_schema) {
  const auto refuse = [&](std::string_view what) {
    return RequestError(fmt::format("tools[{}]{}", index, what), "tools");
  };
  if (const Json& type = member(listed, "type"); !type.is_null() && type != "function") {
    throw refuse(".type must be \"function\"");
  }
  const Json& function = member(listed, "function");
  const Json &name = member(function, "name"), &parameters = member(function, "parameters");
  const Json& strict = member(function, "strict");
  if (!name.is_string() || name.get_ref<const std::string&>().empty())
    throw refuse(".function.name must be a string that is not empty");
  if (!parameters.is_null() && !parameters.is_object()) throw refuse(".function.parameters must be an object");
  if (!strict.is_null() && !strict.is_boolean()) throw refuse(".function.strict must be true or false");

  Tool tool{.name = name.get<std::string>()};
  if (follow_schema || strict == true) tool.schema = schema_text(parameters);
  TypeFinder(parameters, tool.schema.has_value()).add_parameters(parameters, tool);
  return tool;
}

// Of two tools with one name the later holds.
Tools read_tools(const Json& list, bool follow_schemas) {
  if (!list.is_array()) throw RequestError("tools must be a list", "tools");
  Tools tools;
  for (size_t i = 0; i < list.size(); ++i) {
    Tool tool = read_tool(list[i], i, follow_schemas);
    Tool& place = tools[tool.name];
    place = std::move(tool);
  }
  return tools;
}

bool is_forced(ToolChoice choice) { return choice == ToolChoice::required || choice == ToolChoice::named; }

std::optional<std::string> make_constraint(const ParserOptions& options, const ToolFormat& format, const Tools& tools,
                                           bool after_reasoning) {
  const bool named = options.tool_choice == ToolChoice::named, forced = is_forced(options.tool_choice);
  Allowed allowed{.several = options.parallel_tool_calls && !named};
  bool strict = options.strict_calls;
  for (const auto& [name, tool] : tools) {
    if (!named || name == options.tool_name) allowed.tools.push_back(&tool);
    strict = strict || tool.schema;
  }
  if (allowed.tools.empty()) {
    throw RequestError(fmt::format("tool_choice names {}, which is not in tools", options.tool_name), "tool_choice");
  }
  if (!forced && !strict && allowed.several) return std::nullopt;
  const CallGrammar grammar = format.grammar(allowed);
  // Such a constraint bars some plain answers: too high a price when the parser can drop the later calls.
  if (!forced && !strict && grammar.only_first) return std::nullopt;
  return tags::answer(grammar, forced, allowed.several, after_reasoning);
}

// What follows the last token like <|im_start|> or <｜Assistant｜>. Empty if there is none.
std::string_view last_turn(std::string_view prompt) {
  constexpr size_t kLongestToken = 64;
  for (size_t end = prompt.size(); end > 0 && (end = prompt.rfind('<', end - 1)) != std::string_view::npos;) {
    std::string_view token = prompt.substr(end + 1, kLongestToken);
    const size_t close = token.find_first_of("> \n");
    if (close == std::string_view::npos || token[close] != '>') continue;
    token = token.substr(0, close);
    for (const std::string_view bar : {"|", "｜"}) {
      if (token.starts_with(bar) && token.ends_with(bar)) return prompt.substr(end + close + 2);
    }
  }
  return {};
}

// Markers in earlier turns, the user's above all, say nothing about this one.
ReasoningState state_after(std::string_view prompt, const ReasoningFormat& format) {
  while (!prompt.empty() && is_space(prompt.back())) prompt.remove_suffix(1);
  if (prompt.ends_with(format.start)) return ReasoningState::open;
  const std::string_view turn = last_turn(prompt);
  if (prompt.ends_with(format.end) || turn.find(format.end) != std::string_view::npos) return ReasoningState::closed;
  const bool open = format.implied || turn.find(format.start) != std::string_view::npos;
  return open ? ReasoningState::open : ReasoningState::optional;
}

}  // namespace

OutputFormat::OutputFormat(const ParserOptions& options, std::string_view prompt) {
  auto parts = std::make_shared<Parts>();
  if (!options.reasoning_parser.empty()) {
    parts->reasoning = reasoning_format(options.reasoning_parser);
    parts->reasoning_state = state_after(prompt, parts->reasoning);
    parts->reasoning_ends = {parts->reasoning.end};
    parts->visible = {parts->reasoning.start, parts->reasoning.end};
  }

  const bool has_tools = options.tools != nullptr && !options.tools->empty(), forced = is_forced(options.tool_choice);
  if (forced && !has_tools) throw RequestError("this tool_choice needs tools", "tool_choice");
  if (has_tools && options.tool_choice != ToolChoice::none) {
    if (options.tool_parser.empty()) {
      throw RequestError("this tool_choice needs a server started with --tool-call-parser", "tool_choice");
    }
    const ToolFormat& format = tool_format(options.tool_parser);
    parts->calls = &format;
    parts->tools = read_tools(*options.tools, options.strict_arguments || (forced && format.forces_schema));
    parts->several = options.parallel_tool_calls;
    parts->constraint = make_constraint(options, format, parts->tools, !options.reasoning_parser.empty());
    parts->answer_markers.assign(format.openers.begin(), format.openers.end());
    parts->answer_markers.insert(parts->answer_markers.end(), format.closers.begin(), format.closers.end());
    parts->visible.insert(parts->visible.end(), format.visible.begin(), format.visible.end());
    // A constraint starts at the end marker, so a call before it would be free of it.
    if (!parts->constraint && std::ranges::count(format.openers, parts->reasoning.call_start) > 0) {
      parts->reasoning_ends.push_back(parts->reasoning.call_start);
    }
  }
  parts_ = std::move(parts);
}

std::span<const std::string_view> OutputFormat::visible_tokens() const { return parts_->visible; }
std::string_view OutputFormat::reasoning_start() const { return parts_->reasoning.start; }
std::string_view OutputFormat::reasoning_end() const { return parts_->reasoning.end; }
ReasoningState OutputFormat::reasoning_state() const { return parts_->reasoning_state; }
std::optional<std::string> OutputFormat::constraint() const { return parts_->constraint; }

}  // namespace quire
