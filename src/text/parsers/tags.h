#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "text/parsers/format.h"

// The formats of an xgrammar structural tag, each as JSON text.
namespace quire::parsers::tags {

std::string literal(std::string_view text);
std::string optional(std::string_view format);
std::string sequence(const std::vector<std::string>& formats);
std::string any_of(const std::vector<std::string>& formats);

// The tool's schema if it has to be followed, or else any object. `style` is xgrammar's name for the notation.
std::string arguments(const Tool& tool, std::string_view style = "json");

// A call to any one of the tools.
std::string any_tool(const Allowed& allowed, FunctionRef<std::string(const Tool&)> call);

// {"name": ..., "arguments": ...}
std::string json_call(const Allowed& allowed);

// What follows the opening bracket of a list of those.
std::string rest_of_json_list(const Allowed& allowed);

// The whole structural tag for an answer. One that is `forced` holds calls and nothing else.
std::string answer(const CallGrammar& grammar, bool forced, bool several, bool after_reasoning);

}  // namespace quire::parsers::tags
