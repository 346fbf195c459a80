#pragma once

#include <optional>

#include "jinja/args.h"
#include "jinja/value.h"

// What a template finds by name: Jinja's filters, tests and globals with Transformers' additions, and Python's methods.
namespace quire::jinja {

using Filter = Value (*)(const Value& value, const Args& args);
using Test = bool (*)(const Value& value, const Args& args);

template <class T>
struct Named {
  std::string_view name;
  T function;
};

template <class T, size_t kSize>
T find_named(const Named<T> (&table)[kSize], std::string_view name) {
  for (const Named<T>& entry : table) {
    if (entry.name == name) return entry.function;
  }
  return nullptr;
}

// Null for a name that is not known.
Filter find_filter(std::string_view name);
Filter find_sequence_filter(std::string_view name);  // the part of find_filter that works on collections
Test find_test(std::string_view name);

// These throw Error for a name that is not known.
Value apply_filter(std::string_view name, const Value& value, const Args& args);
bool apply_test(std::string_view name, const Value& value, const Args& args);

// Undefined for a name that is not known. `namespace` belongs to the interpreter.
Value find_global(std::string_view name);
Entries make_entries(const Args& args);  // Python's dict(...)

// A method bound to `self`. One that would change its object is undefined, as in Jinja's sandbox.
std::optional<Value> find_method(const Value& self, std::string_view name);
Value call_method(const Value& self, std::string_view name, const Args& args = {});

}  // namespace quire::jinja
