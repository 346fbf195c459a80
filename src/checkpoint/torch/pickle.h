#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"

namespace quire::checkpoint {

// One pickle of protocol 2, read as data: a call is recorded and never made. It takes only the opcodes that a state
// dict needs. Values may refer to each other in cycles, so a reader must not follow them to any depth.
class Pickle {
 public:
  struct Value {
    enum class Kind : uint8_t { none, boolean, integer, string, global, tuple, list, dict, call, persistent };

    Kind kind = Kind::none;
    int64_t number = 0;
    std::string text{};                 // of a string; the "module.name" of a global, or of what a call calls
    std::vector<const Value*> items{};  // a dict's keys and values in turn; a call's arguments; a persistent id's parts
  };

  // Reads from the front of `bytes`, and removes what it read. An OrderedDict needs no permission and becomes a dict.
  Pickle(std::string_view& bytes, FunctionRef<bool(std::string_view global)> is_allowed);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Value& root() const { return *root_; }

 private:
  std::deque<Value> values_;
  const Value* root_;
};

}  // namespace quire::checkpoint
