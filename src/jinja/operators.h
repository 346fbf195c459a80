#pragma once

#include "jinja/value.h"

// Python's operators. Each throws Error where Python raises.
namespace quire::jinja {

enum class Operator {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

Value apply(Operator op, const Value& a, const Value& b);
bool less(const Value& a, const Value& b);
Integer truncate(const Value& number);

// Stable, as Python's sort is, in either direction.
void sort_by_key(Entries& entries, bool reverse);

// `object.name` prefers a method to an item, and `object[key]` the reverse. What is absent is undefined.
Value get_attribute(const Value& object, std::string_view name);
Value get_item(const Value& object, const Value& key);

// A bound that is left out is None.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace quire::jinja
