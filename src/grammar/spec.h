#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace quire {

// What a request's output must look like.
struct GrammarSpec {
  enum class Kind : uint8_t {
    json_schema,     // `text` is the schema, as JSON with its keys in the client's order
    json_object,     // any JSON object
    regex,           // `text` must match the whole output
    choice,          // one of `choices`
    grammar,         // `text` is EBNF or Lark
    structural_tag,  // `text` is the whole JSON object, with "format" or with "structures" and "triggers"
  };

  Kind kind = Kind::json_object;
  std::string text;
  std::vector<std::string> choices;

  // For json_schema and json_object.
  bool disable_any_whitespace = false;         // nothing between JSON tokens
  bool disable_additional_properties = false;  // always so: "properties" admits no others unless the schema says so
  std::optional<std::string> whitespace_pattern;
};

}  // namespace quire
