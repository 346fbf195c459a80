// {"name": "f", "parameters": {...}}, at the start of the answer or after <|python_tag|>; several are joined by ";".

#include "text/parsers/json_calls.h"
#include "text/parsers/tags.h"

namespace quire::parsers {
namespace {

constexpr std::string_view kOpeners[] = {"<|python_tag|>"};
constexpr std::string_view kClosers[] = {";", "<|eom_id|>", "<|eot_id|>"};

std::unique_ptr<CallReader> read(const ReadContext& context) {
  using Rule = JsonCall::Rule;
  return std::make_unique<JsonCall>(context.sink, context.opener.empty() ? Rule::unmarked : Rule::needs_arguments);
}

CallGrammar grammar(const Allowed& allowed) {
  const auto call = [](const Tool& tool) {
    return tags::sequence(
        {tags::literal(" " + quote(tool.name) + ", \"parameters\": "), tags::arguments(tool), tags::literal("}")});
  };
  return {.triggers = {R"({"name":)"}, .body = tags::any_tool(allowed, call), .repeat = "; "};
}

}  // namespace

const ToolFormat& llama3_json() {
  static constexpr ToolFormat kFormat{
      .openers = kOpeners, .lead = '{', .closers = kClosers, .visible = kOpeners, .read = read, .grammar = grammar};
  return kFormat;
}

}  // namespace quire::parsers
