// <|tool_call|> or <tool_call>, then [{"name": "f", "arguments": {...}}, ...]

#include "text/parsers/json_calls.h"
#include "text/parsers/tags.h"

namespace quire::parsers {
namespace {

constexpr std::string_view kOpeners[] = {"<|tool_call|>", "<tool_call>"};

std::unique_ptr<CallReader> read(const ReadContext& context) { return std::make_unique<CallList>(context.sink); }

CallGrammar grammar(const Allowed& allowed) {
  return {.triggers = {kOpeners[0], kOpeners[1]},
          .body = tags::sequence(
              {tags::optional(tags::literal(" ")), tags::literal("["), tags::rest_of_json_list(allowed)})};
}

}  // namespace

const ToolFormat& granite() {
  static constexpr ToolFormat kFormat{
      .openers = kOpeners, .visible = kOpeners, .read = read, .grammar = grammar, .forces_schema = true};
  return kFormat;
}

}  // namespace quire::parsers
