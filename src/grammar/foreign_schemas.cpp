#include "grammar/foreign_schemas.h"

#include <algorithm>

#include "grammar/regex.h"
#include "grammar/rules.h"
#include "grammar/schema.h"
#include "grammar/schema_rules.h"
#include "text/json_tree.h"

namespace quire::grammar {
namespace {

// The converter reads one of these, and nothing beside it.
constexpr std::string_view kSole = " $ref const enum anyOf oneOf allOf ";
constexpr std::string_view kNeverRead =
    " not if then else dependentRequired dependentSchemas dependencies uniqueItems contains minContains maxContains ";

void check_keywords(Schema& document, const Json& schema) {
  const auto has = [&](const char* key) { return schema.contains(key); };
  const bool is_object = has("properties") || has("additionalProperties") || has("unevaluatedProperties");
  const bool typed = has("type") || is_object || has("items") || has("prefixItems") || has("unevaluatedItems");
  std::string sole;
  for (const auto& entry : schema.items()) {
    if (among(kSole, entry.key())) sole = entry.key();
  }
  for (const auto& entry : schema.items()) {
    const std::string& key = entry.key();
    const Json& value = entry.value();
    const auto expect = [&](bool met, std::string_view where) {
      if (!met) refuse("with 'style', 'any_order' or 'excludes', '{}'{} cannot be enforced", key, where);
    };
    if (key == "type" && !sole.empty()) {
      const int types = types_of({&schema});
      const auto within_type = [&](const Case& parts) {
        const auto values = first_list(parts);
        return values ? std::ranges::all_of(*values, [&](const Json* each) { return (type_of(*each) & types) != 0; })
                      : (types_of(parts) & ~types) == 0;
      };
      Json read = Json::object();
      read[sole] = schema[sole];
      expect(std::ranges::all_of(document.cases({document.keep(std::move(read))}), within_type),
             fmt::format(" beside '{}'", sole));
    }
    if (key == sole || !(constrains(key) || among(kSole, key)) || (key == "uniqueItems" && value == false)) continue;
    expect(!among(kNeverRead, key), "");
    expect(sole.empty(), fmt::format(" beside '{}'", sole));
    expect(typed, " without 'type'");
    if (key == "pattern") expect(!has_lookahead(value.get<std::string>()), " with a lookahead");
    if (key == "patternProperties" || key == "propertyNames") {
      expect(!has("properties") && !(has("patternProperties") && has("propertyNames")),
             " beside another keyword that names properties");
    }
    if (key == "patternProperties") {
      expect(value.size() < 2 && (value.empty() || !has_lookahead(value.begin().key())),
             " with two patterns or a lookahead");
    }
    if (key != "required") continue;
    for (const std::string name : value) {
      expect(has("properties") && schema["properties"].contains(name), " of a property that is not declared");
    }
  }
}

// Where the Lark token that starts at `at` ends, if it is one that may hold any text. Otherwise the next byte.
size_t past_token(std::string_view text, size_t at) {
  const char first = text[at];
  if (first == '#' || text.substr(at).starts_with("//")) return std::min(text.find('\n', at), text.size());
  if (first == '<') return std::min(text.find_first_of("> \t\n", at), text.size());
  if (first != '"' && first != '/') return at + 1;
  for (++at; at < text.size() && text[at] != first; ++at) at += text[at] == '\\' ? 1 : 0;
  return std::min(at + 1, text.size());
}

size_t past_object(std::string_view text, size_t at) {
  for (int depth = 0; at < text.size(); at = past_token(text, at)) {
    if (text[at] == '{') ++depth;
    if (text[at] == '}' && --depth == 0) return at + 1;
  }
  return at;
}

}  // namespace

void check_convertible(const Json& schema) {
  Schema document(schema);
  for (const Json* each : document.subschemas) check_keywords(document, *each);
}

Source translate_lark(std::string_view text) {
  constexpr std::string_view kDirective = "%json";
  Source source{.syntax = Source::Syntax::lark, .may_name_tokens = true};
  for (size_t at = 0, end = 0; at < text.size(); at = end) {
    if (!text.substr(at).starts_with(kDirective)) {
      end = past_token(text, at);
      source.text += text.substr(at, end - at);
      continue;
    }
    at += kDirective.size();
    end = past_object(text, at);
    const Json schema = parse_json_tree(std::string(text.substr(at, end - at)), "a %json schema", kMaxJsonDepth);
    const std::string name = fmt::format("json_schema_{}", source.named.size());
    source.named.emplace_back(name, schema_to_ebnf(schema, std::nullopt));
    source.text += fmt::format(" @{} ", name);
  }
  return source;
}

}  // namespace quire::grammar
