#pragma once

#include <optional>

#include "jinja/value.h"

// Values as text, byte for byte as Python writes them.
namespace quire::jinja {

// Adds to a text that is being built, within the budget.
void append(std::string& out, std::string_view text);
std::string repeat(std::string_view text, int64_t count);

void append_str(std::string& out, const Value& value);
std::string str(const Value& value);
std::string repr(const Value& value);

// The value itself if it is a string, so that markup stays markup.
Value as_string(const Value& value);

// As markup, with HTML's special characters replaced unless it is markup already.
Value escape(const Value& value);

// The options of json.dumps.
struct JsonStyle {
  bool ascii = false, sort_keys = false;
  std::optional<std::string> indent;
  std::string comma = ", ", colon = ": ";
};
std::string to_json(const Value& value, const JsonStyle& style);

// `pattern % values` and `pattern.format(args)`.
std::string format_percent(std::string_view pattern, const Value& values);
std::string format_braces(std::string_view pattern, const Args& args);

}  // namespace quire::jinja
