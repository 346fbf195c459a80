#include "jinja/value.h"

#include <algorithm>

#include "base/error.h"
#include "jinja/args.h"
#include "jinja/budget.h"
#include "jinja/loop.h"
#include "jinja/unicode.h"

namespace quire::jinja {
namespace {

constexpr size_t kObjectBytes = 64;  // about what an allocation costs besides its contents

struct Sequence {
  Items items;
  std::string label;
  size_t taken = 0;  // by the readers of a generator
};

template <class T>
T& as(const std::shared_ptr<void>& object) {
  return *static_cast<T*>(object.get());
}

}  // namespace

// Out of line, because inlining them everywhere doubles the time that this folder takes to compile.
Value::Value() = default;
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

Value::Value(Kind kind, std::shared_ptr<void> object, int depth)
    : kind_(kind), depth_(depth), object_(std::move(object)) {
  if (depth > kMaxValueDepth) fail("a value is nested more than {} deep", kMaxValueDepth);
}

Value Value::undefined(std::string why) { return {Kind::undefined, std::make_shared<std::string>(std::move(why))}; }

Value Value::boolean(bool value) {
  Value result(Kind::boolean, nullptr);
  result.integer_ = value;
  return result;
}

Value Value::integer(Integer value) {
  Value result(Kind::integer, nullptr);
  result.integer_ = value;
  return result;
}

Value Value::real(double value) {
  Value result(Kind::real, nullptr);
  result.real_ = value;
  return result;
}

Value Value::string(std::string_view text, bool markup) {
  Budget::check_text(text.size());
  Budget::spend_bytes(kObjectBytes + text.size());
  Value result(Kind::string, std::make_shared<std::string>(text));
  result.markup_ = markup;
  return result;
}

Value Value::sequence(Kind kind, Items items, std::string label) {
  Budget::spend_bytes(kObjectBytes + items.size() * sizeof(Value));
  int depth = 0;
  for (const Value& item : items) depth = std::max(depth, item.depth_);
  return {kind, std::make_shared<Sequence>(Sequence{std::move(items), std::move(label)}), depth + 1};
}

Value Value::dict(Entries entries) {
  Budget::spend_bytes(kObjectBytes + entries.size() * 2 * sizeof(Value));
  int depth = 0;
  for (const auto& [key, value] : entries) depth = std::max({depth, key.depth_, value.depth_});
  return {Kind::dict, std::make_shared<Entries>(std::move(entries)), depth + 1};
}

Value Value::space(std::shared_ptr<Entries> entries) {
  Budget::spend_bytes(kObjectBytes + entries->size() * 2 * sizeof(Value));
  return {Kind::space, std::move(entries)};
}

Value Value::loop(std::shared_ptr<Loop> loop, const Value& source) {
  return {Kind::loop, std::move(loop), source.depth_ + 1};
}

Value Value::function(Function function, const Value& captured) {
  return {Kind::function, std::make_shared<Function>(std::move(function)), captured.depth_ + 1};
}

bool Value::is_same(const Value& other) const {
  if (kind_ != other.kind_) return false;
  return is(Kind::string) || !object_ ? equal(*this, other) : object_ == other.object_;
}

bool Value::truthy() const {
  if (is(Kind::undefined) || is(Kind::none)) return false;
  if (is_number()) return integer_ != 0 || real_ != 0;
  if (is(Kind::string)) return !text().empty();
  if (is(Kind::dict)) return !entries().empty();
  return !has_items() || is(Kind::generator) || !items().empty();
}

std::string_view Value::type_name() const {
  static constexpr std::string_view kNames[] = {"Undefined", "NoneType", "bool",      "int",   "float",
                                                "str",       "list",     "tuple",     "range", "dict view",
                                                "generator", "dict",     "namespace", "loop",  "function"};
  return kNames[static_cast<size_t>(kind_)];
}

const Value& Value::defined() const {
  if (is(Kind::undefined)) throw Error(as<std::string>(object_));
  return *this;
}

void Value::fail_expected(std::string_view what) const { fail("expected {}, not {}", what, defined().type_name()); }

Integer Value::as_integer() const {
  if (!is_integral()) fail_expected("an integer");
  return integer_;
}

int64_t Value::as_index() const {
  constexpr Integer kFar = Integer{1} << 48;
  return static_cast<int64_t>(std::clamp(as_integer(), -kFar, kFar));
}

double Value::as_real() const {
  if (!is_number()) fail_expected("a number");
  return is(Kind::real) ? real_ : static_cast<double>(integer_);
}

const std::string& Value::text() const {
  if (!is(Kind::string)) fail_expected("a string");
  return as<std::string>(object_);
}

const Items& Value::items() const {
  if (!has_items()) fail_expected("a list");
  return as<Sequence>(object_).items;
}

const std::string& Value::label() const {
  if (!has_items()) fail_expected("a list");
  return as<Sequence>(object_).label;
}

const Entries& Value::entries() const {
  if (!is(Kind::dict) && !is(Kind::space)) fail_expected("a dict");
  return as<Entries>(object_);
}

Entries& Value::space_entries() const {
  if (!is(Kind::space)) fail_expected("a namespace");
  return as<Entries>(object_);
}

Loop& Value::as_loop() const {
  if (!is(Kind::loop)) fail_expected("a loop");
  return as<Loop>(object_);
}

Value Value::call(const Args& args) const {
  if (is(Kind::loop)) return as_loop().recurse(args);
  if (!is(Kind::function)) fail_expected("something to call");
  return as<Function>(object_)(args);
}

Items Value::take(size_t count) const {
  QUIRE_CHECK(is(Kind::generator));
  Sequence& sequence = as<Sequence>(object_);
  const auto rest = std::span(sequence.items).subspan(sequence.taken);
  const auto taken = rest.first(std::min(count, rest.size()));
  sequence.taken += taken.size();
  return {taken.begin(), taken.end()};
}

bool equal(const Value& a, const Value& b) {
  Budget::spend_steps(1);
  if (a.is_integral() && b.is_integral()) return a.as_integer() == b.as_integer();
  if (a.is_number() && b.is_number()) return a.as_real() == b.as_real();
  if (a.kind() != b.kind()) return false;
  if (a.is(Kind::undefined) || a.is(Kind::none)) return true;
  if (a.is(Kind::string)) return a.text() == b.text();
  if (a.is_indexed() || a.is(Kind::view)) {
    if (a.items().size() != b.items().size()) return false;
    if (a.is(Kind::view)) return std::is_permutation(a.begin(), a.end(), b.begin(), equal);
    return std::equal(a.begin(), a.end(), b.begin(), equal);
  }
  if (!a.is(Kind::dict)) return a.is_same(b);
  for (const auto& [key, value] : a.entries()) {
    const Value* other = find(b.entries(), key);
    if (!other || !equal(value, *other)) return false;
  }
  return a.entries().size() == b.entries().size();
}

const Value* find(const Entries& entries, const Value& key) {
  if (key.is(Kind::string)) return find(entries, key.text());
  if (key.is(Kind::list) || key.is(Kind::dict)) fail("a {} cannot be a key", key.type_name());
  for (const auto& entry : entries) {
    if (equal(entry.first, key)) return &entry.second;
  }
  return nullptr;
}

const Value* find(const Entries& entries, std::string_view key) {
  Budget::spend_steps(entries.size() / 8);
  for (const auto& entry : entries) {
    if (entry.first.is(Kind::string) && entry.first.text() == key) return &entry.second;
  }
  return nullptr;
}

void assign(Entries& entries, const Value& key, Value value) {
  if (const Value* slot = find(entries, key)) {
    *const_cast<Value*>(slot) = std::move(value);
  } else {
    entries.emplace_back(key, std::move(value));
  }
}

Value iterate(const Value& value) {
  if (value.is(Kind::generator)) return Value::list(value.take(SIZE_MAX));
  Items items;
  if (value.has_items()) {
    Budget::spend_steps(value.items().size());
    return value;
  } else if (value.is(Kind::string)) {
    for (std::string_view rest = value.text(); !rest.empty();) items.push_back(Value::string(pop_character(rest)));
  } else if (value.is(Kind::dict)) {
    for (const auto& entry : value.entries()) items.push_back(entry.first);
  } else if (!value.is(Kind::undefined)) {
    value.fail_expected("something to loop over");
  }
  return Value::list(std::move(items));
}

size_t length(const Value& value) {
  if (value.is(Kind::undefined)) return 0;
  if (value.is(Kind::string)) return count_characters(value.text());
  if (value.is(Kind::dict)) return value.entries().size();
  if (value.is(Kind::loop)) return value.as_loop().length();
  if (!value.has_items() || value.is(Kind::generator)) value.fail_expected("something with a length");
  return value.items().size();
}

const Value& Arg::value() const {
  if (!passed) fail("the argument '{}' is missing", name);
  return *passed;
}

Args Args::after(size_t count) const {
  if (positional.size() < count) fail("an argument is missing");
  return {Items(positional.begin() + static_cast<ptrdiff_t>(count), positional.end()), named};
}

void Args::match(std::span<Arg> parameters) const {
  if (positional.size() > parameters.size()) {
    fail("expected at most {} arguments, not {}", parameters.size(), positional.size());
  }
  for (size_t i = 0; i < positional.size(); ++i) parameters[i].passed = &positional[i];
  for (const auto& [name, value] : named) {
    const auto parameter = std::ranges::find(parameters, name.text(), &Arg::name);
    if (parameter == parameters.end() || parameter->passed) fail("unexpected argument '{}'", name.text());
    parameter->passed = &value;
  }
}

}  // namespace quire::jinja
