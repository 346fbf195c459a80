#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// What a model's way of writing calls or reasoning has to supply.
namespace quire::parsers {

// A set of JSON types.
using Types = uint8_t;
inline constexpr Types kString = 1, kInteger = 2, kNumber = 4, kBoolean = 8, kNull = 16, kStructure = 32;
inline constexpr Types kTrimmed = 64;  // a string of a fixed form, around which white space is only layout

struct Tool {
  std::string name;
  std::optional<std::string> schema;                // JSON text; present if the constraint holds the arguments to it
  std::map<std::string, Types, std::less<>> types;  // of the parameters that declare any
};

using Tools = std::map<std::string, Tool, std::less<>>;

// Where a reader reports. Each function also settles the text that was read so far. What is unsettled when the reader
// stops becomes content, so a reader must not report in the middle of a character that it holds.
class CallSink {
 public:
  virtual void call(std::string_view name) = 0;
  virtual void arguments(std::string_view piece) = 0;
  virtual void settle() = 0;

 protected:
  ~CallSink() = default;
};

// Reads what follows an opener. It sees one byte at a time, so it cannot depend on how the text was cut.
class CallReader {
 public:
  virtual ~CallReader() = default;

  // False if the byte is not the reader's, because its text is complete or malformed. It then gets no more.
  virtual bool put(char byte) = 0;

  // The output ended while the reader was still taking bytes.
  virtual void finish() {}
};

struct ReadContext {
  CallSink& sink;
  const Tools& tools;
  std::string_view opener;  // empty for ToolFormat::lead
};

// The calls that a constraint admits.
struct Allowed {
  std::vector<const Tool*> tools;
  bool several = false;
};

struct CallGrammar {
  std::vector<std::string_view> triggers;  // any one of these, then
  std::string body;                        // this format of a structural tag
  std::optional<std::string_view> repeat;  // what comes before a further trigger, if one may follow
  std::vector<std::string_view> excluded;  // openers that would get round the constraint
  bool only_first = false;                 // the trigger is one character, and plain text anywhere but at the start
};

using Markers = std::span<const std::string_view>;

struct ToolFormat {
  Markers openers;  // each starts a reader, anywhere in the answer
  char lead = 0;    // starts a reader, and is its first byte, at the start of the answer or straight after a call
  Markers closers;  // dropped straight after a call
  Markers visible;  // the markers that may be special tokens
  std::unique_ptr<CallReader> (*read)(const ReadContext& context) = nullptr;
  CallGrammar (*grammar)(const Allowed& allowed) = nullptr;
  bool forces_schema = false;  // a forced call follows its schema even if the tool is not strict
  bool short_ids = false;      // nine letters or digits
};

struct ReasoningFormat {
  std::string_view start, end;
  bool implied = false;         // the output is reasoning even if neither it nor the prompt has the start marker
  std::string_view call_start;  // also ends the reasoning, if the tool format has this opener
};

// Both throw Error for an unknown name.
const ToolFormat& tool_format(std::string_view name);
const ReasoningFormat& reasoning_format(std::string_view name);

inline bool is_space(char byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }
inline bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

// Whether it can be part of a name or a number that has no quotes.
inline bool is_word(char byte) {
  return is_digit(byte) || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || static_cast<uint8_t>(byte) >= 0x80 ||
         byte == '_' || byte == '-' || byte == '+' || byte == '.';
}

}  // namespace quire::parsers
