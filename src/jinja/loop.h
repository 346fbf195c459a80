#pragma once

#include "jinja/value.h"

namespace quire::jinja {

// The `loop` variable. As in Jinja, the loop's condition sees an item only when the item is needed, so it can depend on
// what the body has done.
class Loop {
 public:
  using Condition = std::function<bool(const Value&)>;

  Loop(Value source, Condition condition, Function recurse, int depth)
      : source_(std::move(source)), condition_(std::move(condition)), recurse_(std::move(recurse)), depth_(depth) {}

  // The next item, or null at the end.
  const Value* advance() { return item(visited_++); }

  // Drops what refers to the interpreter's stack, in case the template has kept this object.
  void finish();

  size_t length();
  Value attribute(const Value& self, std::string_view name);
  Value recurse(const Args& args) const;

 private:
  const Value* item(size_t index);

  Value source_;
  Condition condition_;  // may be empty
  Function recurse_;     // empty unless the loop is `recursive`
  int depth_;
  bool finished_ = false;
  size_t tested_ = 0, visited_ = 0;
  std::vector<const Value*> kept_;  // into source_
  Value last_changed_;
};

}  // namespace quire::jinja
