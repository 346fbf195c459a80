// The filters on collections.

#include <algorithm>

#include "base/error.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

namespace quire::jinja {
namespace {

Value generator(Items items) { return Value::sequence(Kind::generator, std::move(items)); }
Value no_item() { return Value::undefined("the sequence is empty"); }
Items split(const Value& text, std::string_view at) {
  return call_method(text, "split", {{Value::string(at)}}).items();
}

// Follows an `attribute` argument, such as "function.name" or "calls.0", from an item.
class Path {
 public:
  explicit Path(const Arg& attribute, const Arg& fallback = {}) : fallback_(fallback) {
    if (!attribute.given()) return;
    keys_ = attribute.value().is(Kind::string) ? split(attribute.value(), ".") : Items{attribute.value()};
    for (Value& key : keys_) {
      if (key.is(Kind::string) && call_method(key, "isdigit").truthy()) key = apply_filter("int", key, {});
    }
  }

  Value operator()(Value item) const {
    for (const Value& key : keys_) {
      item = get_item(item, key);
      if (item.is(Kind::undefined) && fallback_.given()) item = fallback_.value();
    }
    return item;
  }

 private:
  Items keys_;
  Arg fallback_;
};

Value sort_key(const Value& value, const Arg& case_sensitive) {
  return value.is(Kind::string) && !case_sensitive.flag_or(false) ? call_method(value, "lower") : value;
}

// Each item under its sort key.
Entries keyed(const Value& value, const Path& path, const Arg& case_sensitive) {
  Entries entries;
  for (const Value& item : iterate(value)) entries.emplace_back(sort_key(path(item), case_sensitive), item);
  return entries;
}

Value sorted(Entries entries, const Arg& reverse) {
  sort_by_key(entries, reverse.flag_or(false));
  Items items;
  for (auto& entry : entries) items.push_back(std::move(entry.second));
  return Value::list(std::move(items));
}

Value sort(const Value& value, const Args& args) {
  const auto [reverse, case_sensitive, attribute] = args.bind("reverse", "case_sensitive", "attribute");
  std::vector<Path> paths;
  if (attribute.given() && attribute.value().is(Kind::string)) {
    for (const Value& part : split(attribute.value(), ",")) paths.emplace_back(Arg{.passed = &part});
  } else {
    paths.emplace_back(attribute);
  }
  Entries entries;
  for (const Value& item : iterate(value)) {
    Items keys;
    for (const Path& path : paths) keys.push_back(sort_key(path(item), case_sensitive));
    entries.emplace_back(Value::list(std::move(keys)), item);
  }
  return sorted(std::move(entries), reverse);
}

Value dictsort(const Value& value, const Args& args) {
  const auto [case_sensitive, by, reverse] = args.bind("case_sensitive", "by", "reverse");
  const std::string_view side = by.text_or("key");
  if (side != "key" && side != "value") fail("'dictsort' sorts by key or by value");
  const Value index = Value::integer(side == "key" ? 0 : 1);
  return sorted(keyed(call_method(value, "items"), Path({.passed = &index}), case_sensitive), reverse);
}

Value groupby(const Value& value, const Args& args) {
  const auto [attribute, fallback, case_sensitive] = args.bind("attribute", "default", "case_sensitive");
  const Path path({.passed = &attribute.value()}, fallback);
  Entries entries = keyed(value, path, case_sensitive);
  sort_by_key(entries, false);
  Items groups;
  for (size_t first = 0, end = 0; first < entries.size(); first = end) {
    Items members;
    do {
      members.push_back(entries[end++].second);
    } while (end < entries.size() && equal(entries[end].first, entries[first].first));
    groups.push_back(Value::sequence(Kind::tuple, {path(members[0]), Value::list(members)}, "group"));
  }
  return Value::list(std::move(groups));
}

Value unique(const Value& value, const Args& args) {
  const auto [case_sensitive, attribute] = args.bind("case_sensitive", "attribute");
  Entries seen;
  Items items;
  for (const auto& entry : keyed(value, Path(attribute), case_sensitive)) {
    if (find(seen, entry.first)) continue;
    seen.push_back(entry);
    items.push_back(entry.second);
  }
  return generator(std::move(items));
}

template <bool kLargest>
Value extreme(const Value& value, const Args& args) {
  const auto [case_sensitive, attribute] = args.bind("case_sensitive", "attribute");
  const Entries entries = keyed(value, Path(attribute), case_sensitive);
  const auto best = std::ranges::min_element(
      entries, [](const auto& a, const auto& b) { return kLargest ? less(b.first, a.first) : less(a.first, b.first); });
  return best == entries.end() ? no_item() : best->second;
}

Value sum(const Value& value, const Args& args) {
  const auto [attribute, start] = args.bind("attribute", "start");
  const Path path(attribute);
  Value total = start.passed ? start.value() : Value::integer(0);
  for (const Value& item : iterate(value)) total = apply(Operator::add, total, path(item));
  return total;
}

Value join(const Value& value, const Args& args) {
  const auto [separator, attribute] = args.bind("d", "attribute");
  const Path path(attribute);
  std::string out;
  bool later = false;
  for (const Value& item : iterate(value)) {
    if (std::exchange(later, true) && separator.passed) append_str(out, separator.value());
    append_str(out, path(item));
  }
  return Value::string(out);
}

Value map(const Value& value, const Args& args) {
  Items items;
  if (!value.truthy()) return generator({});
  if (args.positional.empty()) {
    const auto [attribute, fallback] = args.bind("attribute", "default");
    const Path path({.passed = &attribute.value()}, fallback);
    for (const Value& item : iterate(value)) items.push_back(path(item));
  } else {
    if (args.positional.size() > kMaxValueDepth) fail("'map' has too many arguments");  // each may name `map` again
    const Args rest = args.after(1);
    for (const Value& item : iterate(value)) items.push_back(apply_filter(args.positional[0].text(), item, rest));
  }
  return generator(std::move(items));
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& value, const Args& args) {
  if (!value.truthy()) return generator({});
  const Args test = args.after(kByAttribute ? 1 : 0), rest = test.after(test.positional.empty() ? 0 : 1);
  const Path path({.passed = kByAttribute ? args.positional.data() : nullptr});
  Items items;
  for (const Value& item : iterate(value)) {
    const Value subject = path(item);
    const bool holds =
        test.positional.empty() ? subject.truthy() : apply_test(test.positional[0].text(), subject, rest);
    if (holds == kKeep) items.push_back(item);
  }
  return generator(std::move(items));
}

Value batch(const Value& value, const Args& args) {
  const auto [count, fill] = args.bind("linecount", "fill_with");
  const int64_t size = count.value().as_index();
  Items rows, row;
  for (const Value& item : iterate(value)) {
    if (std::ssize(row) == size) rows.push_back(Value::list(std::exchange(row, {})));
    row.push_back(item);
  }
  if (!row.empty()) {
    const Value padding = Value::list(fill.given() ? Items{fill.value()} : Items{});
    rows.push_back(apply(Operator::add, Value::list(row),
                         apply(Operator::multiply, padding, Value::integer(size - std::ssize(row)))));
  }
  return generator(std::move(rows));
}

Value first(const Value& value, const Args& args) {
  args.bind();
  const Value items = value.is(Kind::generator) ? Value::list(value.take(1)) : iterate(value);
  return items.truthy() ? items.items().front() : no_item();
}

Value last(const Value& value, const Args& args) {
  args.bind();
  if (value.is(Kind::generator)) value.fail_expected("a list");
  const Value items = iterate(value);
  return items.truthy() ? items.items().back() : no_item();
}

Value reverse(const Value& value, const Args& args) {
  args.bind();
  if (value.is(Kind::string)) return get_slice(value, {}, {}, Value::integer(-1));
  Items items = iterate(value).items();
  std::ranges::reverse(items);
  return Value::sequence(value.is(Kind::generator) ? Kind::list : Kind::generator, std::move(items));
}

Value count(const Value& value, const Args& args) {
  args.bind();
  return Value::integer(length(value));
}

Value to_list(const Value& value, const Args& args) {
  args.bind();
  return Value::list(iterate(value).items());
}

Value pairs(const Value& value, const Args& args) {
  return generator(value.is(Kind::undefined) ? Items{} : call_method(value, "items", args).items());
}

constexpr Named<Filter> kFilters[] = {
    {"batch", batch},
    {"count", count},
    {"dictsort", dictsort},
    {"first", first},
    {"groupby", groupby},
    {"items", pairs},
    {"join", join},
    {"last", last},
    {"length", count},
    {"list", to_list},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

Filter find_sequence_filter(std::string_view name) { return find_named(kFilters, name); }

}  // namespace quire::jinja
