#include "server/grammar_fields.h"

#include <array>
#include <string>
#include <utility>

#include "server/json_fields.h"

namespace quire {
namespace {

using namespace fields;
using Kind = GrammarSpec::Kind;

struct Spelling {
  Kind kind;
  std::string_view name;      // in `structured_outputs`
  std::string_view old_name;  // in the body
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {Kind::json_schema, "json", "guided_json"},
    {Kind::regex, "regex", "guided_regex"},
    {Kind::choice, "choice", "guided_choice"},
    {Kind::grammar, "grammar", "guided_grammar"},
    {Kind::structural_tag, "structural_tag", "structural_tag"},
});

GrammarSpec read_spec(Kind kind, const Json& value, std::string_view name) {
  if (kind == Kind::choice) return {.kind = kind, .choices = convert_list<std::string>(value, name)};
  if (value.is_string() || kind == Kind::regex || kind == Kind::grammar) {
    return {.kind = kind, .text = convert<std::string>(value, name)};
  }
  if (!value.is_object()) malformed(name, "an object, or its JSON as a string");
  return {.kind = kind, .text = value.dump()};
}

std::optional<GrammarSpec> read_response_format(const Json& body) {
  const Json* format = find(body, "response_format", Json::value_t::object);
  if (!format) return std::nullopt;
  const Json* given = find(*format, "type");
  const std::string type = given && given->is_string() ? given->get<std::string>() : "";
  if (type == "text") return std::nullopt;
  if (type == "json_object") return GrammarSpec{.kind = Kind::json_object};
  if (type == "structural_tag") return read_spec(Kind::structural_tag, *format, "response_format");
  if (type != "json_schema")
    malformed("response_format", "of the type text, json_object, json_schema or structural_tag");
  const Json* wrapper = find(*format, "json_schema");
  const Json* schema = wrapper ? find(*wrapper, "schema") : nullptr;
  if (!schema) malformed("response_format", "given with a json_schema.schema when its type is json_schema");
  return read_spec(Kind::json_schema, *schema, "response_format");
}

}  // namespace

std::optional<GrammarSpec> read_grammar(const Json& body) {
  std::optional<GrammarSpec> spec = read_response_format(body);
  const auto add = [&](GrammarSpec next, std::string_view name) {
    if (spec) {
      throw RequestError(fmt::format("{} adds a second constraint on the output; a request can have one.", name),
                         std::string(name));
    }
    spec = std::move(next);
  };
  const Json* options = find(body, "structured_outputs", Json::value_t::object);
  for (const auto& [kind, name, old_name] : kSpellings) {
    if (const Json* value = find(body, old_name)) add(read_spec(kind, *value, old_name), old_name);
    if (const Json* value = options ? find(*options, name) : nullptr) {
      add(read_spec(kind, *value, fmt::format("structured_outputs.{}", name)), "structured_outputs");
    }
  }
  if (options && get<bool>(*options, "json_object").value_or(false)) {
    add({.kind = Kind::json_object}, "structured_outputs");
  }
  if (!spec) {
    if (!options) return std::nullopt;
    throw RequestError("structured_outputs needs one of json, regex, choice, grammar, json_object and structural_tag.",
                       "structured_outputs");
  }

  spec->whitespace_pattern = get<std::string>(body, "guided_whitespace_pattern");
  if (options) {
    if (auto pattern = get<std::string>(*options, "whitespace_pattern")) spec->whitespace_pattern = std::move(pattern);
    spec->disable_any_whitespace = get<bool>(*options, "disable_any_whitespace").value_or(false);
    spec->disable_additional_properties = get<bool>(*options, "disable_additional_properties").value_or(false);
  }
  return spec;
}

}  // namespace quire
