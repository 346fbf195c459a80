#include "jinja/loop.h"

#include "base/error.h"
#include "jinja/args.h"

namespace quire::jinja {

const Value* Loop::item(size_t index) {
  const Items& items = source_.items();
  if (!condition_) return index < items.size() ? &items[index] : nullptr;
  while (!finished_ && kept_.size() <= index && tested_ < items.size()) {
    const Value& candidate = items[tested_++];
    if (condition_(candidate)) kept_.push_back(&candidate);
  }
  return index < kept_.size() ? kept_[index] : nullptr;
}

void Loop::finish() {
  finished_ = true;
  last_changed_ = {};
}

size_t Loop::length() {
  if (!condition_) return source_.items().size();
  item(SIZE_MAX);
  return kept_.size();
}

Value Loop::recurse(const Args& args) const {
  if (!recurse_ || finished_) fail("only a running loop that is marked 'recursive' can be called");
  return recurse_(args);
}

Value Loop::attribute(const Value& self, std::string_view name) {
  const auto index = static_cast<Integer>(visited_) - 1;
  if (name == "index0") return Value::integer(index);
  if (name == "index") return Value::integer(index + 1);
  if (name == "first") return Value::boolean(index == 0);
  if (name == "last") return Value::boolean(!item(visited_));
  if (name == "length") return Value::integer(length());
  if (name == "revindex") return Value::integer(length() - index);
  if (name == "revindex0") return Value::integer(length() - index - 1);
  if (name == "depth0") return Value::integer(depth_);
  if (name == "depth") return Value::integer(depth_ + 1);
  if (name == "previtem") return index > 0 ? *item(visited_ - 2) : Value::undefined("there is no previous item");
  if (name == "nextitem") return item(visited_) ? *item(visited_) : Value::undefined("there is no next item");
  if (name == "cycle") {
    return Value::function([index](const Args& args) {
      if (args.positional.empty()) fail("loop.cycle needs something to cycle through");
      return args.positional[static_cast<size_t>(index) % args.positional.size()];
    });
  }
  if (name == "changed") {
    const auto changed = [self](const Args& args) {
      Loop& loop = self.as_loop();
      if (loop.finished_) fail("the loop has ended");
      const Value now = Value::tuple(args.positional);
      return Value::boolean(!equal(std::exchange(loop.last_changed_, now), now));
    };
    return Value::function(changed, self);
  }
  return Value::undefined(fmt::format("the loop has no '{}'", name));
}

}  // namespace quire::jinja
