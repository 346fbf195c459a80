#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quire::jinja {

class Args;
class Loop;
class Value;

using Integer = __int128;  // holds every JSON integer, signed or not; overflow is an error
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;  // in insertion order
using Function = std::function<Value(const Args&)>;

// Values nest no deeper than this, which bounds every recursion over them, destruction included.
inline constexpr int kMaxValueDepth = 256;

// Python's types, as far as a template can tell them apart.
enum class Kind : uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  range,
  view,       // of a dict's keys, values or items
  generator,  // what `map` and `select` return: always true, without a length, and used up by reading
  dict,
  space,  // namespace(), the one thing that a template can change
  loop,
  function,
};

// A Python value. Copies share their contents. All but generators, namespaces and loops, which never outlive one
// rendering, are immutable and may be shared between threads.
class Value {
 public:
  Value();  // None
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  static Value undefined(std::string why);  // `why` is the error to give if it is used
  static Value boolean(bool value);
  static Value integer(Integer value);
  static Value real(double value);
  static Value string(std::string_view text, bool markup = false);
  static Value list(Items items) { return sequence(Kind::list, std::move(items)); }
  static Value tuple(Items items) { return sequence(Kind::tuple, std::move(items)); }
  static Value sequence(Kind kind, Items items, std::string label = {});
  static Value dict(Entries entries);  // the keys are distinct
  static Value space(std::shared_ptr<Entries> entries);
  static Value loop(std::shared_ptr<Loop> loop, const Value& source);
  static Value function(Function function, const Value& captured = {});

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::boolean) || is(Kind::integer); }
  bool is_number() const { return is_integral() || is(Kind::real); }
  bool is_indexed() const { return kind_ >= Kind::list && kind_ <= Kind::range; }
  bool has_items() const { return kind_ >= Kind::list && kind_ <= Kind::generator; }
  bool is_markup() const { return markup_; }  // marked by `safe` or `escape`: `+` escapes what is added to it
  bool is_same(const Value& other) const;     // Python's `is`
  bool truthy() const;
  std::string_view type_name() const;

  // Each of these throws Error for a value of another kind.
  Integer as_integer() const;
  int64_t as_index() const;  // clamped to a range in which sums cannot overflow
  double as_real() const;
  const std::string& text() const;
  const Items& items() const;
  const std::string& label() const;  // a range's repr, a view's type, or "group" on a tuple from `groupby`
  const Entries& entries() const;    // of a dict or a namespace
  Entries& space_entries() const;
  Loop& as_loop() const;
  Value call(const Args& args) const;

  Items::const_iterator begin() const { return items().begin(); }
  Items::const_iterator end() const { return items().end(); }

  // Removes and returns up to `count` items of a generator.
  Items take(size_t count) const;

  const Value& defined() const;  // throws Error if it is undefined
  [[noreturn]] void fail_expected(std::string_view what) const;

 private:
  Value(Kind kind, std::shared_ptr<void> object, int depth = 0);

  Kind kind_ = Kind::none;
  bool markup_ = false;
  int depth_ = 0;
  double real_ = 0;
  Integer integer_ = 0;
  std::shared_ptr<void> object_;
};

// Python's `==`.
bool equal(const Value& a, const Value& b);

// Null if the key is absent.
const Value* find(const Entries& entries, const Value& key);
const Value* find(const Entries& entries, std::string_view key);

void assign(Entries& entries, const Value& key, Value value);

// What a `for` over `value` visits, as a value that has items.
Value iterate(const Value& value);

size_t length(const Value& value);

}  // namespace quire::jinja
