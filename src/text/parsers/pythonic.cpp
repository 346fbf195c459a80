// [f(a=1), g(b="x")], at the start of the answer or between <|python_start|> and <|python_end|>.

#include "text/parsers/json_calls.h"
#include "text/parsers/python_literal.h"
#include "text/parsers/tags.h"

namespace quire::parsers {
namespace {

constexpr std::string_view kOpeners[] = {"<|python_start|>"};
constexpr std::string_view kClosers[] = {"<|python_end|>"};
constexpr std::string_view kVisible[] = {"<|python_start|>", "<|python_end|>"};

class PythonCall final : public ListItem {
 public:
  explicit PythonCall(CallSink& sink) : sink_(sink) {}

  bool put(char byte) override {
    if (!in_arguments_) {
      if (is_word(byte)) {
        name_ += byte;
        return true;
      }
      if (byte != '(' || name_.empty()) return false;
      in_arguments_ = true;
    }
    if (!arguments_.put(byte, json_)) return false;
    // Prose such as [see(figure 2)] differs from a call only at the first keyword's equals sign.
    if (!announced_ && ((byte == '=' && json_.ends_with(": ")) || complete())) {
      announced_ = true;
      sink_.call(name_);
    }
    if (announced_ && !json_.empty()) {
      sink_.arguments(json_);
      json_.clear();
    }
    return true;
  }

  bool complete() const override { return arguments_.complete(); }

 private:
  CallSink& sink_;
  std::string name_, json_;
  PythonLiteral arguments_{true};
  bool in_arguments_ = false, announced_ = false;
};

std::unique_ptr<ListItem> make_item(CallSink& sink, char first) {
  if (first == '{') return std::make_unique<JsonCall>(sink, JsonCall::Rule::unmarked);
  return std::make_unique<PythonCall>(sink);
}

std::unique_ptr<CallReader> read(const ReadContext& context) {
  return std::make_unique<CallList>(context.sink, make_item);
}

// xgrammar cannot hold Python's notation to a schema, so constrained calls are JSON objects in the same list.
CallGrammar grammar(const Allowed& allowed) {
  return {.triggers = {"["}, .body = tags::rest_of_json_list(allowed), .excluded = {kOpeners[0]}, .only_first = true};
}

}  // namespace

const ToolFormat& pythonic() {
  static constexpr ToolFormat kFormat{.openers = kOpeners,
                                      .lead = '[',
                                      .closers = kClosers,
                                      .visible = kVisible,
                                      .read = read,
                                      .grammar = grammar,
                                      .forces_schema = true};
  return kFormat;
}

}  // namespace quire::parsers
