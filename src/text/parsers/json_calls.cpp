#include "text/parsers/json_calls.h"

#include <utility>

namespace quire::parsers {

bool JsonCall::put(char byte) {
  if (!follow(byte)) return false;
  if (announced_) sink_.settle();
  return true;
}

bool JsonCall::follow(char byte) {
  if (state_ == State::key || state_ == State::value) {
    if (scanner_.put(byte, streaming_ ? arguments_ : token_)) {
      report();
      return true;
    }
    if (!scanner_.complete() || !(state_ == State::key ? end_key() : end_value())) return false;
  }
  if (state_ == State::closed) return false;
  if (is_space(byte)) return true;

  if (byte == '}' && (state_ == State::before_key || state_ == State::after_value)) return close();
  if ((state_ == State::start && byte == '{') || (state_ == State::after_value && byte == ',')) {
    state_ = State::before_key;
  } else if (state_ == State::colon && byte == ':') {
    state_ = State::before_value;
  } else if (state_ == State::before_key && byte == '"') {
    begin(State::key);
    return follow(byte);
  } else if (state_ == State::before_value) {
    begin(State::value);
    streaming_ = in_arguments() && byte == '{';
    return follow(byte);
  } else {
    return false;
  }
  return true;
}

void JsonCall::begin(State state) {
  state_ = state;
  scanner_ = {};
  token_.clear();
}

bool JsonCall::end_key() {
  const bool first = !key_;
  key_ = unquote(token_).value_or("");
  state_ = State::colon;
  return rule_ != Rule::unmarked || !first || key_ == "name" || key_ == "type" || key_ == "id" || in_arguments();
}

bool JsonCall::end_value() {
  state_ = State::after_value;
  if (key_ == "name" && name_.empty()) {
    name_ = unquote(token_).value_or("");
    if (name_.empty()) return false;
  } else if (in_arguments()) {
    if (!std::exchange(streaming_, false)) {
      // Some models write the arguments as the API does: JSON inside a string.
      const auto inner = token_ == "null" ? "{}" : as_json(unquote(token_).value_or(""));
      if (!inner || !inner->ends_with('}')) return false;
      arguments_ = *inner;
    }
    has_arguments_ = true;
  }
  report();
  return true;
}

bool JsonCall::close() {
  if (!has_arguments_ && rule_ == Rule::optional_arguments) arguments_ = "{}";
  report();
  if (announced_) state_ = State::closed;
  return announced_;
}

void JsonCall::report() {
  if (name_.empty() || arguments_.empty()) return;
  if (!std::exchange(announced_, true)) sink_.call(name_);
  sink_.arguments(arguments_);
  arguments_.clear();
}

std::unique_ptr<ListItem> CallList::json_item(CallSink& sink, char /*first*/) {
  return std::make_unique<JsonCall>(sink, JsonCall::Rule::optional_arguments);
}

bool CallList::put(char byte) {
  if (state_ == State::item) {
    if (item_->put(byte)) return true;
    if (!item_->complete()) return false;
    state_ = State::after_item;
  }
  if (state_ == State::closed) return false;
  if (is_space(byte)) return true;

  if (state_ == State::start) {
    state_ = State::before_item;
    return byte == '[';
  }
  if (item_ && (byte == ']' || byte == ',')) {
    state_ = byte == ']' ? State::closed : State::before_item;
    sink_.settle();
    return true;
  }
  if (state_ == State::after_item) return false;
  state_ = State::item;
  item_ = make_(sink_, byte);
  return item_->put(byte);
}

}  // namespace quire::parsers
