#include "text/parsers/tags.h"

#include <fmt/ranges.h>

#include "text/parsers/json_scanner.h"

namespace quire::parsers::tags {
namespace {

std::string regex(std::string_view pattern) {
  return fmt::format(R"({{"type":"regex","pattern":{}}})", quote(pattern));
}

std::string tag(std::string_view begin, std::string_view content, std::string_view end = {}) {
  return fmt::format(R"({{"type":"tag","begin":{},"content":{},"end":{}}})", quote(begin), content, quote(end));
}

// At least one.
std::string separated(const std::vector<std::string>& tags, std::string_view separator, bool several) {
  return fmt::format(
      R"({{"type":"tags_with_separator","tags":[{}],"separator":{},"at_least_one":true,"stop_after_first":{}}})",
      fmt::join(tags, ","), quote(separator), !several);
}

std::string strings(const std::vector<std::string_view>& texts) {
  std::vector<std::string> quoted;
  quoted.reserve(texts.size());
  for (const std::string_view text : texts) quoted.push_back(quote(text));
  return fmt::format("[{}]", fmt::join(quoted, ","));
}

}  // namespace

std::string literal(std::string_view text) {
  return fmt::format(R"({{"type":"const_string","value":{}}})", quote(text));
}

std::string optional(std::string_view format) { return fmt::format(R"({{"type":"optional","content":{}}})", format); }

std::string sequence(const std::vector<std::string>& formats) {
  return fmt::format(R"({{"type":"sequence","elements":[{}]}})", fmt::join(formats, ","));
}

std::string any_of(const std::vector<std::string>& formats) {
  return fmt::format(R"({{"type":"or","elements":[{}]}})", fmt::join(formats, ","));
}

std::string arguments(const Tool& tool, std::string_view style) {
  // Without a bound a model that wants to write something else can write white space for ever.
  constexpr int kMaxSpaces = 32;
  return fmt::format(R"({{"type":"json_schema","json_schema":{},"style":"{}","max_whitespace_cnt":{}}})",
                     tool.schema.value_or(R"({"type":"object","additionalProperties":true})"), style, kMaxSpaces);
}

std::string any_tool(const Allowed& allowed, FunctionRef<std::string(const Tool&)> call) {
  std::vector<std::string> calls;
  calls.reserve(allowed.tools.size());
  for (const Tool* tool : allowed.tools) calls.push_back(call(*tool));
  return any_of(calls);
}

std::string json_call(const Allowed& allowed) {
  return any_tool(allowed, [](const Tool& tool) {
    const std::string start = fmt::format(R"({{"name": {}, "arguments": )", quote(tool.name));
    return sequence({literal(start), arguments(tool), literal("}")});
  });
}

std::string rest_of_json_list(const Allowed& allowed) {
  return tag("", separated({tag("", json_call(allowed))}, ", ", allowed.several), "]");
}

std::string answer(const CallGrammar& grammar, bool forced, bool several, bool after_reasoning) {
  std::vector<std::string> calls;
  calls.reserve(grammar.triggers.size());
  for (const std::string_view trigger : grammar.triggers) calls.push_back(tag(trigger, grammar.body));

  std::string format;
  if (forced || grammar.only_first) {
    format = separated(calls, grammar.repeat.value_or(""), several && grammar.repeat);
    if (!forced) {
      const std::string first = regex(fmt::format(R"([^\{} \t\r\n])", grammar.triggers.front()));
      const std::string rest = fmt::format(R"({{"type":"any_text","excludes":{}}})", strings(grammar.excluded));
      format = any_of({format, sequence({first, rest})});
    }
    if (after_reasoning || !forced) format = sequence({regex(R"([ \n]{0,4})"), format});
  } else {
    format = fmt::format(R"({{"type":"triggered_tags","triggers":{},"tags":[{}],"excludes":{},"stop_after_first":{}}})",
                         strings(grammar.triggers), fmt::join(calls, ","), strings(grammar.excluded), !several);
  }
  return fmt::format(R"({{"type":"structural_tag","format":{}}})", format);
}

}  // namespace quire::parsers::tags
