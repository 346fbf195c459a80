// The input is a digit that picks the parsers, a digit that picks the prompt and the options, and a model's output.
// Any cut equals no cut, and arguments are JSON or the start of it.

#include <nlohmann/json.hpp>

#include <random>

#include "fuzz/target.h"
#include "parsers/joined.h"

namespace {

using namespace quire;
using Json = nlohmann::ordered_json;

std::vector<OutputFormat> make_formats() {
  const Json tools = Json::parse(R"([{"function": {"name": "f", "parameters": {"properties": {
      "s": {"type": "string"}, "i": {"type": "integer"}, "o": {"type": "object"}, "b": {"type": "boolean"},
      "u": {"type": ["string", "number", "null", "array"]}}}}}])");
  std::vector<OutputFormat> formats;
  for (const char* name : {"hermes", "llama3_json", "mistral", "qwen3_coder", "pythonic", "granite"}) {
    ParserOptions options{.tool_parser = name, .tools = &tools, .tool_choice = ToolChoice::automatic};
    formats.emplace_back(options, "");
    options.reasoning_parser = "qwen3";
    formats.emplace_back(options, "");
    formats.emplace_back(options, "<think>");
    options.parallel_tool_calls = false;
    options.strict_arguments = true;
    formats.emplace_back(options, "</think>");
  }
  return formats;
}

void check_arguments(const std::string& arguments) {
  if (Json::accept(arguments)) return QUIRE_CHECK(arguments.find('{') != std::string::npos);
  try {
    const Json ignored = Json::parse(arguments);
  } catch (const Json::parse_error& error) {
    // JSON's grammar allows half a surrogate pair, which this library refuses.
    QUIRE_CHECK(error.byte > arguments.size() || std::string_view(error.what()).find("surrogate") != std::string::npos);
  } catch (const Json::out_of_range&) {
    return;  // and a number that no double holds
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::vector<OutputFormat> formats = make_formats();
  if (size < 2) return 0;
  const OutputFormat& format = formats[data[0] % 6 * 4 + data[1] % 4];
  const std::string_view output = fuzz::as_text(data + 2, size - 2);

  const Joined whole = parse_in_pieces(format, output, [&] { return output.size(); });
  std::minstd_rand random(size);
  QUIRE_CHECK(whole == parse_in_pieces(format, output, [] { return size_t{1}; }));
  QUIRE_CHECK(whole == parse_in_pieces(format, output, [&] { return random() % 12; }));
  for (const auto& [name, arguments] : whole.calls) check_arguments(arguments);
  return 0;
}
