#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Splits a chat model's output into reasoning, content and tool calls.
namespace quire {

// For the command line. Both throw Error, with the known names, for an unknown one.
void check_tool_parser(std::string_view name);
void check_reasoning_parser(std::string_view name);

enum class ToolChoice : uint8_t { none, automatic, required, named };

struct ParserOptions {
  std::string tool_parser;       // --tool-call-parser, or empty
  std::string reasoning_parser;  // --reasoning-parser, or empty

  // A list as in a chat request: [{"type": "function", "function": {"name", "parameters", "strict"}}]. Not kept.
  const nlohmann::ordered_json* tools = nullptr;
  ToolChoice tool_choice = ToolChoice::none;  // `automatic` without tools is `none`
  std::string tool_name;                      // for `named`
  bool parallel_tool_calls = true;            // false keeps only the first call
  bool strict_arguments = false;              // treat every tool as `strict`
  bool strict_calls = false;                  // constrain the form of calls even if no tool is `strict`
};

// Where the prompt leaves the model.
enum class ReasoningState : uint8_t {
  closed,    // all that follows is the answer; also without a reasoning parser
  open,      // the output is reasoning up to the end marker
  optional,  // the same if the output begins with the start marker; if not, it is all answer
};

struct ParsedDelta {
  enum class Kind : uint8_t { reasoning, content, call, arguments };

  Kind kind = Kind::content;
  std::string text;  // valid UTF-8, never empty. For `call`, the function's name; for `arguments`, a piece of JSON
  int index = 0;     // of the call, from 0. A call comes once, and its arguments follow before any other call
  std::string id;    // for `call`
};

// How one request's outputs are read. Immutable, and cheap to copy.
class OutputFormat {
 public:
  // `prompt` is the rendered chat, and is not kept. Throws RequestError for a malformed tool, a named tool that is not
  // listed, `required` without tools, and a tool choice other than `none` without a tool parser.
  OutputFormat(const ParserOptions& options, std::string_view prompt);

  // The markers that the parser must see. Those that are special tokens must not be skipped by the detokenizer. Others
  // may be no token at all.
  std::span<const std::string_view> visible_tokens() const;

  // Empty without a reasoning parser.
  std::string_view reasoning_start() const;
  std::string_view reasoning_end() const;
  ReasoningState reasoning_state() const;

  // An xgrammar structural tag, as JSON text, if the request needs one: for `required`, a named tool, a `strict` tool
  // or parallel calls off. It describes the answer, which is what follows any reasoning.
  std::optional<std::string> constraint() const;

 private:
  friend class OutputParser;
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

// Reads one choice, in time linear in its length. Joined, the deltas are the same however the text is cut, but for the
// ids, which are random. No text makes it throw.
class OutputParser {
 public:
  explicit OutputParser(const OutputFormat& format);
  OutputParser(OutputParser&&) noexcept;
  OutputParser& operator=(OutputParser&&) noexcept;
  ~OutputParser();

  // What `text` settles; the start of a possible marker is held. Bytes that are not UTF-8 become U+FFFD.
  std::vector<ParsedDelta> feed(std::string_view text);

  // Call once, after the last text: all that is still held.
  std::vector<ParsedDelta> finish();

  // Whether the text so far ends inside the reasoning.
  bool in_reasoning() const;

  // The calls announced so far. If there are any, `stop` becomes `tool_calls`, except for a named tool.
  int calls() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace quire
