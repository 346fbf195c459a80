// <tool_call><function=f><parameter=k>value</parameter></function></tool_call>, with a line break between the parts.
// A value is bare text, so its type comes from the tool's schema.

#include <utility>

#include "text/parsers/json_scanner.h"
#include "text/parsers/marker_finder.h"
#include "text/parsers/tags.h"
#include "text/parsers/typed_value.h"

namespace quire::parsers {
namespace {

constexpr std::string_view kFunction = "<function=", kParameter = "<parameter=";
constexpr std::string_view kOpeners[] = {"<tool_call>", kFunction};
constexpr std::string_view kClosers[] = {"</tool_call>"};
constexpr std::string_view kVisible[] = {"<tool_call>", "</tool_call>", kFunction,
                                         "</function>", kParameter,     "</parameter>"};
constexpr std::string_view kBetweenValues[] = {kParameter, "</function>", "</tool_call>"};
// The last two are for a model that forgets the closing tag, which it cannot do under a schema.
constexpr std::string_view kValueEnds[] = {"\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>"};

class Reader final : public CallReader {
 public:
  explicit Reader(const ReadContext& context)
      : sink_(context.sink), tools_(context.tools), expected_(context.opener == kFunction ? "" : kFunction) {}

  bool put(char byte) override {
    switch (state_) {
      case State::name: return in_name(byte);
      case State::between: between(byte); return true;
      case State::key: in_key(byte); return true;
      case State::value: in_value(byte); return true;
      case State::closed: break;
    }
    return false;
  }

  void finish() override {
    if (state_ == State::between) follow("</function>");
  }

 private:
  enum class State : uint8_t { name, between, key, value, closed };

  bool in_name(char byte) {
    if (!expected_.empty()) {
      if (byte != expected_.front()) return expected_ == kFunction && is_space(byte);
      expected_.remove_prefix(1);
    } else if (byte != '>') {
      text_ += byte;
      return byte != '\n' && byte != '<';
    } else {
      if (text_.empty()) return false;
      if (const auto found = tools_.find(text_); found != tools_.end()) tool_ = &found->second;
      sink_.call(text_);
      sink_.arguments("{");
      state_ = State::between;
    }
    return true;
  }

  void between(char byte) {
    std::string ignored;
    if (const std::string_view marker = finder_.put(byte, kBetweenValues, ignored); !marker.empty()) follow(marker);
  }

  void follow(std::string_view marker) {
    text_.clear();
    if (marker.ends_with(kParameter)) {
      state_ = State::key;
    } else if (marker.ends_with("</parameter>")) {
      state_ = State::between;
    } else {
      state_ = State::closed;
      sink_.arguments("}");
    }
  }

  void in_key(char byte) {
    if (byte != '>') {
      text_ += byte;
      return;
    }
    types_ = kString;
    if (tool_ != nullptr) {
      if (const auto found = tool_->types.find(text_); found != tool_->types.end()) types_ = found->second;
    }
    sink_.arguments(std::exchange(separator_, ", ") + quote(text_) + (types_ == kString ? ": \"" : ": "));
    text_.clear();
    state_ = State::value;
    at_start_ = true;
  }

  // A string is streamed; any other value waits until it is whole.
  void in_value(char byte) {
    const bool constrained = tool_ != nullptr && tool_->schema;
    const std::string_view end = finder_.put(byte, Markers(kValueEnds).first(constrained ? 2 : 4), text_);
    if (!text_.empty() && std::exchange(at_start_, false) && text_.front() == '\n') text_.erase(0, 1);
    if (types_ == kString && !text_.empty()) {
      std::string piece;
      append_escaped(piece, std::exchange(text_, {}));
      sink_.arguments(piece);
    }
    if (end.empty()) return;
    sink_.arguments(types_ == kString ? "\"" : typed_value(text_, types_));
    follow(end);
  }

  CallSink& sink_;
  const Tools& tools_;
  const Tool* tool_ = nullptr;  // null if the request has none of this name
  std::string_view expected_;   // before the name
  State state_ = State::name;
  MarkerFinder finder_;
  std::string text_;  // of the name, key or value
  const char* separator_ = "";
  Types types_ = kString;
  bool at_start_ = false;  // of a value, where a line break is only layout
};

std::unique_ptr<CallReader> read(const ReadContext& context) { return std::make_unique<Reader>(context); }

CallGrammar grammar(const Allowed& allowed) {
  const auto call = [](const Tool& tool) {
    return tags::sequence({tags::literal("\n<function=" + tool.name + ">\n"), tags::arguments(tool, "qwen_xml"),
                           tags::optional(tags::literal("\n")), tags::literal("</function>\n</tool_call>")});
  };
  return {.triggers = {"<tool_call>"}, .body = tags::any_tool(allowed, call), .repeat = "\n", .excluded = {kFunction}};
}

}  // namespace

const ToolFormat& qwen3_coder() {
  static constexpr ToolFormat kFormat{
      .openers = kOpeners, .closers = kClosers, .visible = kVisible, .read = read, .grammar = grammar};
  return kFormat;
}

}  // namespace quire::parsers
