// Parses for the Python tests. Each line of input has the fields of ParserOptions, "prompt" and "outputs", and gets one
// line: {"constraint", "results": [{"reasoning", "content", "calls": [[name, arguments]]}]}.

#include <nlohmann/json.hpp>

#include <iostream>

#include "parsers/joined.h"

namespace {

using namespace quire;
using Json = nlohmann::ordered_json;

Json run(const Json& request) {
  const std::string choice = request.value("tool_choice", "auto");
  const OutputFormat format({.tool_parser = request["tool_parser"],
                             .reasoning_parser = request.value("reasoning_parser", ""),
                             .tools = &request["tools"],
                             .tool_choice = choice == "auto"       ? ToolChoice::automatic
                                            : choice == "required" ? ToolChoice::required
                                                                   : ToolChoice::named,
                             .tool_name = choice,
                             .parallel_tool_calls = request.value("parallel_tool_calls", true)},
                            request.value("prompt", ""));
  Json results = Json::array();
  for (const Json& output : request["outputs"]) {
    const Joined joined = parse_in_pieces(format, output.get<std::string>(), [] { return size_t{3}; });
    Json calls = Json::array();
    for (const auto& [name, arguments] : joined.calls) calls.push_back(Json::array({name, arguments}));
    results.push_back({{"reasoning", joined.reasoning}, {"content", joined.content}, {"calls", calls}});
  }
  return {{"constraint", format.constraint().value_or("")}, {"results", results}};
}

}  // namespace

int main() {
  for (std::string line; std::getline(std::cin, line);) std::cout << run(Json::parse(line)).dump() << '\n';
}
