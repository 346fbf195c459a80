// <tool_call>{"name": "f", "arguments": {...}}</tool_call>, once for each call.

#include "text/parsers/json_calls.h"
#include "text/parsers/tags.h"

namespace quire::parsers {
namespace {

constexpr std::string_view kOpeners[] = {"<tool_call>"};
constexpr std::string_view kClosers[] = {"</tool_call>"};
constexpr std::string_view kVisible[] = {"<tool_call>", "</tool_call>"};

std::unique_ptr<CallReader> read(const ReadContext& context) {
  return std::make_unique<JsonCall>(context.sink, JsonCall::Rule::needs_arguments);
}

CallGrammar grammar(const Allowed& allowed) {
  const std::string line_break = tags::optional(tags::literal("\n"));
  return {.triggers = {"<tool_call>"},
          .body = tags::sequence({line_break, tags::json_call(allowed), line_break, tags::literal("</tool_call>")}),
          .repeat = "\n"};
}

}  // namespace

const ToolFormat& hermes() {
  static constexpr ToolFormat kFormat{
      .openers = kOpeners, .closers = kClosers, .visible = kVisible, .read = read, .grammar = grammar};
  return kFormat;
}

}  // namespace quire::parsers
