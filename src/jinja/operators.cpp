#include "jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>
#include <numeric>

#include "base/error.h"
#include "jinja/budget.h"
#include "jinja/builtins.h"
#include "jinja/loop.h"
#include "jinja/print.h"
#include "jinja/unicode.h"

namespace quire::jinja {
namespace {

bool is_list_or_tuple(const Value& value) { return value.is(Kind::list) || value.is(Kind::tuple); }

[[noreturn]] void fail_operands(std::string_view verb, const Value& a, const Value& b) {
  fail("cannot {} {} and {}", verb, a.defined().type_name(), b.defined().type_name());
}

std::partial_ordering order(const Value& a, const Value& b) {
  if (a.is_integral() && b.is_integral()) return a.as_integer() <=> b.as_integer();
  if (a.is_number() && b.is_number()) return a.as_real() <=> b.as_real();
  if (a.is(Kind::string) && b.is(Kind::string)) return a.text() <=> b.text();
  if (a.kind() != b.kind() || !is_list_or_tuple(a)) fail_operands("order", a, b);
  const auto [left, right] = std::mismatch(a.begin(), a.end(), b.begin(), b.end(), equal);
  if (left == a.end() || right == b.end()) return a.items().size() <=> b.items().size();
  return order(*left, *right);
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::dict)) return find(container.entries(), item) != nullptr;
  if (container.is(Kind::string)) {
    Budget::spend_steps(container.text().size() / 64);
    return container.text().find(item.text()) != std::string::npos;
  }
  for (const Value& candidate : iterate(container)) {
    if (equal(candidate, item)) return true;
  }
  return false;
}

Integer integer_arithmetic(Operator op, Integer a, Integer b) {
  Integer result = 1;
  bool overflow = false;
  if (op == Operator::add) {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == Operator::subtract) {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == Operator::multiply) {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == Operator::power) {
    for (; b > 0 && !overflow; b /= 2) {
      if (b % 2 != 0) overflow = __builtin_mul_overflow(result, a, &result);
      if (b > 1) overflow |= __builtin_mul_overflow(a, a, &a);
    }
  } else if (b == -1) {  // the one divisor that can overflow
    return op == Operator::modulo ? 0 : integer_arithmetic(Operator::subtract, 0, a);
  } else {
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    result = op == Operator::modulo ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
  }
  if (overflow) fail("an integer needs more than 128 bits");
  return result;
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) fail_operands("do arithmetic on", left, right);
  const double a = left.as_real(), b = right.as_real();
  const bool divides = op == Operator::divide || op == Operator::floor_divide || op == Operator::modulo;
  const bool inverts = op == Operator::power && b < 0;
  if ((divides && b == 0) || (inverts && a == 0)) fail("division by zero");
  if (left.is_integral() && right.is_integral() && op != Operator::divide && !inverts) {
    return Value::integer(integer_arithmetic(op, left.as_integer(), right.as_integer()));
  }
  if (op == Operator::add) return Value::real(a + b);
  if (op == Operator::subtract) return Value::real(a - b);
  if (op == Operator::multiply) return Value::real(a * b);
  if (op == Operator::divide) return Value::real(a / b);
  if (op == Operator::power) return Value::real(std::pow(a, b));
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return Value::real(op == Operator::modulo ? std::copysign(rest, b) : std::round((a - rest) / b));
}

Value add(const Value& a, const Value& b) {
  if (a.is_number() && b.is_number()) return arithmetic(Operator::add, a, b);
  if (a.kind() != b.kind() || !(a.is(Kind::string) || is_list_or_tuple(a))) fail_operands("add", a, b);
  if (a.is_markup() || b.is_markup()) return Value::string(escape(a).text() + escape(b).text(), true);
  if (a.is(Kind::string)) return Value::string(a.text() + b.text());
  Items items = a.items();
  items.insert(items.end(), b.begin(), b.end());
  return Value::sequence(a.kind(), std::move(items));
}

Value multiply(const Value& a, const Value& b) {
  if (a.is_number() && (b.is(Kind::string) || is_list_or_tuple(b))) return multiply(b, a);
  if (a.is(Kind::string)) return Value::string(repeat(a.text(), b.as_index()), a.is_markup());
  if (!is_list_or_tuple(a)) return arithmetic(Operator::multiply, a, b);
  Items items;
  for (int64_t count = b.as_index(); count > 0 && a.truthy(); --count) {
    Budget::check_text((items.size() + a.items().size()) * sizeof(Value));
    items.insert(items.end(), a.begin(), a.end());
  }
  return Value::sequence(a.kind(), std::move(items));
}

Value missing(const Value& object, std::string_view key) {
  return Value::undefined(fmt::format("the {} has no '{}'", object.type_name(), key));
}

// What Python's getattr finds.
std::optional<Value> own_attribute(const Value& object, std::string_view name) {
  if (object.is(Kind::loop)) return object.as_loop().attribute(object, name);
  if (object.is(Kind::space)) {
    if (const Value* value = find(object.entries(), name)) return *value;
  }
  if (object.is(Kind::tuple) && object.label() == "group" && (name == "grouper" || name == "list")) {
    return object.items()[name == "list" ? 1 : 0];
  }
  return find_method(object, name);
}

}  // namespace

Value apply(Operator op, const Value& a, const Value& b) {
  switch (op) {
    case Operator::add: return add(a, b);
    case Operator::multiply: return multiply(a, b);
    case Operator::modulo:
      return a.is(Kind::string) ? Value::string(format_percent(a.text(), b)) : arithmetic(op, a, b);
    case Operator::concatenate: return Value::string(str(a) + str(b));
    case Operator::equal: return Value::boolean(equal(a, b));
    case Operator::not_equal: return Value::boolean(!equal(a, b));
    case Operator::less: return Value::boolean(std::is_lt(order(a, b)));
    case Operator::less_equal: return Value::boolean(std::is_lteq(order(a, b)));
    case Operator::greater: return Value::boolean(std::is_gt(order(a, b)));
    case Operator::greater_equal: return Value::boolean(std::is_gteq(order(a, b)));
    case Operator::in: return Value::boolean(contains(b, a));
    case Operator::not_in: return Value::boolean(!contains(b, a));
    default: return arithmetic(op, a, b);
  }
}

bool less(const Value& a, const Value& b) {
  Budget::spend_steps(1);
  return std::is_lt(order(a, b));
}

Integer truncate(const Value& number) {
  if (number.is_integral()) return number.as_integer();
  if (!(std::abs(number.as_real()) < 0x1p127)) fail("{} cannot be made an integer", repr(number));
  return static_cast<Integer>(number.as_real());
}

void sort_by_key(Entries& entries, bool reverse) {
  // The position breaks ties. A heap sort stays in bounds even when NaN keys make the order inconsistent.
  std::vector<size_t> positions(entries.size());
  std::iota(positions.begin(), positions.end(), 0);
  const auto before = [&](size_t i, size_t j) {
    const Value &a = entries[reverse ? j : i].first, &b = entries[reverse ? i : j].first;
    return less(a, b) || (i < j && !less(b, a));
  };
  std::make_heap(positions.begin(), positions.end(), before);
  std::sort_heap(positions.begin(), positions.end(), before);
  Entries sorted;
  for (const size_t position : positions) sorted.push_back(std::move(entries[position]));
  entries = std::move(sorted);
}

Value get_attribute(const Value& object, std::string_view name) {
  if (auto attribute = own_attribute(object.defined(), name)) return *std::move(attribute);
  const Value* item = object.is(Kind::dict) ? find(object.entries(), name) : nullptr;
  return item ? *item : missing(object, name);
}

Value get_item(const Value& object, const Value& key) {
  if (object.defined().is(Kind::dict) && !key.is(Kind::list) && !key.is(Kind::dict)) {
    if (const Value* item = find(object.entries(), key)) return *item;
  }
  if (key.is(Kind::string)) return get_attribute(object, key.text());
  if (key.is_integral() && (object.is_indexed() || object.is(Kind::string))) {
    const auto size = static_cast<int64_t>(length(object));
    const int64_t index = key.as_index() + (key.as_index() < 0 ? size : 0);
    if (index >= 0 && index < size) {
      if (object.is_indexed()) return object.items()[index];
      return get_slice(object, Value::integer(index), Value::integer(index + 1), {});
    }
  }
  return missing(object, repr(key));
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const bool is_text = object.is(Kind::string);
  if (!is_text && !object.is_indexed()) object.fail_expected("a string or a list to slice");
  const int64_t stride = step.is(Kind::none) ? 1 : step.as_index();
  if (stride == 0) fail("the step of a slice cannot be zero");
  const auto size = static_cast<int64_t>(length(object));
  const int64_t low = stride > 0 ? 0 : -1, high = low + size;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Kind::none)) return fallback;
    return std::clamp(bound.as_index() + (bound.as_index() < 0 ? size : 0), low, high);
  };
  const int64_t first = resolve(start, stride > 0 ? low : high), end = resolve(stop, stride > 0 ? high : low);
  if (is_text && stride == 1) {
    Budget::spend_steps(size / 64);
    const std::string_view rest = std::string_view(object.text()).substr(byte_offset(object.text(), first));
    return Value::string(rest.substr(0, byte_offset(rest, std::max<int64_t>(end - first, 0))), object.is_markup());
  }
  const Value source = iterate(object);
  Items items;
  for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) items.push_back(source.items()[i]);
  if (!is_text) return Value::sequence(object.is(Kind::tuple) ? Kind::tuple : Kind::list, std::move(items));
  std::string text;
  for (const Value& character : items) text += character.text();
  return Value::string(text, object.is_markup());
}

}  // namespace quire::jinja
