#include "grammar/translate.h"

#include <algorithm>

#include "grammar/automaton.h"
#include "grammar/foreign_schemas.h"
#include "grammar/regex.h"
#include "grammar/rules.h"
#include "grammar/schema.h"
#include "grammar/schema_rules.h"
#include "text/json_tree.h"
#include "text/utf8.h"

namespace quire::grammar {
namespace {

constexpr int kMaxOperators = 8000;
constexpr size_t kMaxTagBytes = 8 << 20;

Json parse_json(const std::string& text) { return parse_json_tree(text, "it", kMaxJsonDepth); }

std::string regex_to_ebnf(std::string_view expression) {
  if (!has_lookahead(expression)) return "root ::= " + Regex::parse(expression).ebnf(false);
  Rules rules;
  std::string ebnf = rules.ebnf(add_intersection(rules, conditions_of(expression, false), 0, kUnbounded, false));
  if (ebnf.empty()) refuse("no text matches it");
  return ebnf;
}

// As vLLM decides: EBNF has "::=" outside a comment.
bool is_lark(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const std::string_view line = text.substr(at, text.find('\n', at) - at);
    if (line.find("::=") < std::min(line.find('#'), line.find("//"))) return false;
    at += line.size() + 1;
  }
  return true;
}

void check_text(std::string_view text, bool allow_nul) {
  if (text::valid_length(text) != text.size()) refuse("it is not UTF-8");
  if (!allow_nul && text.find('\0') != std::string_view::npos) refuse("it holds a NUL character");
}

// xgrammar recurses over a regular expression's groups and repeats without allocating, where no budget can stop it.
// Only in Lark can an expression span lines. A backslash may spell any of the others.
void check_operators(std::string_view text, bool by_line = false) {
  int count = 0;
  for (const char byte : text) {
    if (by_line && byte == '\n') count = 0;
    if (std::string_view("(*+?{\\").find(byte) != std::string_view::npos && ++count > kMaxOperators) {
      refuse("{} has more than {} groups, repeats and escapes", by_line ? "a line of it" : "it", kMaxOperators);
    }
  }
}

void check_operators_within(const Json& value) {
  if (value.is_string()) check_operators(value.get_ref<const std::string&>());
  if (!value.is_structured()) return;
  for (const auto& [key, inner] : value.items()) {
    check_operators(key);
    check_operators_within(inner);
  }
}

// Replaces the schemas and regular expressions in a structural tag by our own grammars for them.
void rewrite(Json& format, size_t& bytes) {
  if (!format.is_structured()) return;
  const Json type = format.is_object() ? format.value("type", Json()) : Json();
  std::string ebnf;
  if (format.contains("json_schema") && (type.is_null() || type == "json_schema" || type == "qwen_xml_parameter")) {
    const Json limit = format.value("max_whitespace_cnt", Json());
    if (!limit.is_null() && !(limit.is_number_integer() && limit >= 0)) refuse("max_whitespace_cnt must be a count");
    const Json& schema = format["json_schema"];
    const int64_t max_whitespace = limit.is_null() || limit > kMaxWhitespace ? kMaxWhitespace : limit.get<int64_t>();
    ebnf = schema_to_ebnf(schema, std::nullopt, max_whitespace);
    if (type == "qwen_xml_parameter" || format.value("style", Json("json")) != "json" ||
        format.value("any_order", Json(false)) != false || !format.value("excludes", Json()).empty()) {
      // Only xgrammar's converter knows these forms.
      check_operators_within(schema);
      check_convertible(schema);
      format["max_whitespace_cnt"] = max_whitespace;
      return;
    }
  } else if (type == "regex" && format.value("pattern", Json()).is_string()) {
    ebnf = regex_to_ebnf(format["pattern"].get<std::string>());
  } else {
    if (format.contains("grammar")) check_operators_within(format["grammar"]);
    for (Json& inner : format) rewrite(inner, bytes);
    return;
  }
  bytes += ebnf.size();
  if (bytes > kMaxTagBytes) refuse("it is too complex: its grammars would exceed {} MiB", kMaxTagBytes >> 20);
  format = {{"type", "grammar"}, {"grammar", std::move(ebnf)}};
}

Json modern_tag(const Json& old) {
  const Json& structures = old["structures"];
  if (!structures.is_array() || !old.contains("triggers")) refuse("'structures' must be an array, beside 'triggers'");
  Json tags = Json::array();
  for (const Json& each : structures) {
    if (!each.contains("begin") || !each.contains("schema") || !each.contains("end")) {
      refuse("each of 'structures' needs 'begin', 'schema' and 'end'");
    }
    const Json content{{"type", "json_schema"}, {"json_schema", each["schema"]}};
    tags.push_back({{"type", "tag"}, {"begin", each["begin"]}, {"content", content}, {"end", each["end"]}});
  }
  return {{"format", {{"type", "triggered_tags"}, {"triggers", old["triggers"]}, {"tags", std::move(tags)}}}};
}

}  // namespace

Source translate(const GrammarSpec& spec) {
  using Kind = GrammarSpec::Kind;
  if (spec.kind == Kind::json_schema || spec.kind == Kind::json_object) {
    const Json schema = parse_json(spec.kind == Kind::json_schema ? spec.text : R"({"type": "object"})");
    Source source;
    source.text = schema_to_ebnf(schema, spec.disable_any_whitespace ? "" : spec.whitespace_pattern, kMaxWhitespace,
                                 &source.outline);
    return source;
  }
  if (spec.kind == Kind::regex) return {.text = regex_to_ebnf(spec.text)};
  if (spec.kind == Kind::choice) {
    if (spec.choices.empty()) refuse("there is nothing to choose from");
    Rules rules;
    const int root = rules.add();
    for (const std::string& choice : spec.choices) {
      check_text(choice, true);
      rules.extend(root, {literal(choice)});
    }
    return {.text = rules.ebnf(root)};
  }
  if (spec.kind == Kind::grammar) {
    check_text(spec.text, false);
    check_operators(spec.text, !is_lark(spec.text));
    return is_lark(spec.text) ? translate_lark(spec.text) : Source{Source::Syntax::ebnf, spec.text, true};
  }
  Json tag = parse_json(spec.text);
  if (tag.contains("structures")) tag = modern_tag(tag);
  if (!tag.contains("format")) refuse("it needs 'format', or 'structures' and 'triggers'");
  size_t bytes = 0;
  rewrite(tag["format"], bytes);
  tag["type"] = "structural_tag";
  return {Source::Syntax::structural_tag, tag.dump(), true};
}

}  // namespace quire::grammar
