// [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...] or, from tokenizer v11, [TOOL_CALLS]f[ARGS]{...} for each call.

#include "text/parsers/json_calls.h"
#include "text/parsers/marker_finder.h"
#include "text/parsers/tags.h"

namespace quire::parsers {
namespace {

constexpr std::string_view kOpeners[] = {"[TOOL_CALLS]"};
constexpr std::string_view kAfterName[] = {"[ARGS]", "[CALL_ID]"};
constexpr std::string_view kVisible[] = {"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"};

class Reader final : public CallReader {
 public:
  explicit Reader(CallSink& sink) : sink_(sink), list_(sink) {}

  bool put(char byte) override {
    if (state_ == State::start) {
      if (is_space(byte)) return true;
      state_ = byte == '[' ? State::list : State::name;
    }
    if (state_ == State::list) return list_.put(byte);
    if (state_ != State::arguments) {
      if (byte != '{' || finder_.holds()) return before_arguments(byte);
      if (name_.empty()) return false;
      sink_.call(name_);
      state_ = State::arguments;
    }
    std::string piece;
    if (!scanner_.put(byte, piece)) return false;
    sink_.arguments(piece);
    return true;
  }

 private:
  enum class State : uint8_t { start, list, name, id, gap, arguments };

  bool before_arguments(char byte) {
    std::string text;
    if (const std::string_view marker = finder_.put(byte, kAfterName, text); !marker.empty()) {
      state_ = marker == "[CALL_ID]" ? State::id : State::gap;
    }
    if (text.empty()) return true;
    if (text.size() > 1) return false;
    if (is_space(text[0])) {
      state_ = State::gap;
      return true;
    }
    if (state_ == State::gap || !is_word(text[0])) return false;
    if (state_ == State::name) name_ += text;
    return true;
  }

  CallSink& sink_;
  State state_ = State::start;
  CallList list_;
  MarkerFinder finder_;
  std::string name_;
  JsonScanner scanner_;
};

std::unique_ptr<CallReader> read(const ReadContext& context) { return std::make_unique<Reader>(context.sink); }

// Both forms, since the model knows which is its own.
CallGrammar grammar(const Allowed& allowed) {
  const std::string list =
      tags::sequence({tags::optional(tags::literal(" ")), tags::literal("["), tags::rest_of_json_list(allowed)});
  const std::string named = tags::any_tool(allowed, [](const Tool& tool) {
    return tags::sequence({tags::literal(tool.name), tags::optional(tags::literal("[ARGS]")), tags::arguments(tool)});
  });
  return {.triggers = {"[TOOL_CALLS]"}, .body = tags::any_of({list, named}), .repeat = ""};
}

}  // namespace

const ToolFormat& mistral() {
  static constexpr ToolFormat kFormat{.openers = kOpeners,
                                      .visible = kVisible,
                                      .read = read,
                                      .grammar = grammar,
                                      .forces_schema = true,
                                      .short_ids = true};
  return kFormat;
}

}  // namespace quire::parsers
