#pragma once

#include <array>
#include <span>

#include "jinja/value.h"

namespace quire::jinja {

// One parameter of a built-in function, and what was passed for it. For the methods with a fallback, None counts as
// nothing.
struct Arg {
  std::string_view name;
  const Value* passed = nullptr;

  const Value& value() const;  // throws Error if nothing was passed
  bool given() const { return passed && !passed->is(Kind::none); }
  bool flag_or(bool fallback) const { return passed ? passed->truthy() : fallback; }
  int64_t index_or(int64_t fallback) const { return given() ? passed->as_index() : fallback; }
  std::string_view text_or(std::string_view fallback) const { return given() ? passed->text() : fallback; }
};

// The arguments of one call.
class Args {
 public:
  Items positional;
  Entries named;

  // Matches the arguments to parameters as Python does: `auto [old, replacement] = args.bind("old", "new")`.
  template <class... Names>
  std::array<Arg, sizeof...(Names)> bind(const Names&... names) const {
    std::array<Arg, sizeof...(Names)> parameters{Arg{names}...};
    match(parameters);
    return parameters;
  }

  const Value& only() const { return bind("value")[0].value(); }
  Args after(size_t count) const;  // without the first `count` positional arguments

 private:
  void match(std::span<Arg> parameters) const;
};

}  // namespace quire::jinja
