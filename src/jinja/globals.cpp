// The functions that every template can call.

#include <ctime>

#include "base/error.h"
#include "jinja/builtins.h"
#include "jinja/print.h"

namespace quire::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // the limit of Jinja's sandbox

Value range(const Args& args) {
  const auto [first, second, third] = args.bind("start", "stop", "step");
  const int64_t start = second.passed ? first.value().as_index() : 0;
  const int64_t stop = (second.passed ? second : first).value().as_index(), step = third.index_or(1);
  if (step == 0) fail("the step of a range cannot be zero");
  Items items;
  for (int64_t i = start; step > 0 ? i < stop : i > stop; i += step) {
    if (items.size() == kMaxRange) fail("a range may hold at most {} numbers", kMaxRange);
    items.push_back(Value::integer(i));
  }
  return Value::sequence(Kind::range, std::move(items),
                         fmt::format("range({}, {}{})", start, stop, step == 1 ? "" : fmt::format(", {}", step)));
}

Value raise_exception(const Args& args) { throw Error(str(args.bind("message")[0].value())); }

Value strftime_now(const Args& args) {
  const std::string& format = args.bind("format")[0].value().text();
  timespec now{};
  std::timespec_get(&now, TIME_UTC);
  std::tm local{};
  localtime_r(&now.tv_sec, &local);
  // Python fills these in before the C library sees the format; its `now()` has no time zone.
  std::string pattern;
  for (size_t i = 0; i < format.size(); ++i) {
    const std::string piece = format.substr(i, format[i] == '%' ? 2 : 1);
    i += piece.size() - 1;
    if (piece != "%z" && piece != "%Z") pattern += piece == "%f" ? fmt::format("{:06}", now.tv_nsec / 1000) : piece;
  }
  std::string text(64 + 16 * pattern.size(), '\0');
  text.resize(std::strftime(text.data(), text.size(), pattern.c_str(), &local));
  return Value::string(text);
}

Value joiner(const Args& args) {
  const Value separator = Value::string(args.bind("sep")[0].text_or(", "));
  return Value::function([separator, used = false](const Args&) mutable {
    return std::exchange(used, true) ? separator : Value::string("");
  });
}

constexpr Named<Value (*)(const Args&)> kGlobals[] = {
    {"dict", [](const Args& args) { return Value::dict(make_entries(args)); }},
    {"joiner", joiner},
    {"raise_exception", raise_exception},
    {"range", range},
    {"strftime_now", strftime_now},
};

}  // namespace

Entries make_entries(const Args& args) {
  if (args.positional.size() > 1) fail("expected at most one positional argument");
  Entries entries;
  for (const Value& source : args.positional) {
    for (const Value& item : source.defined().is(Kind::dict) ? call_method(source, "items") : iterate(source)) {
      const Items pair = iterate(item).items();
      if (pair.size() != 2) fail("a dict is made from pairs");
      assign(entries, pair[0], pair[1]);
    }
  }
  for (const auto& [key, value] : args.named) assign(entries, key, value);
  return entries;
}

Value find_global(std::string_view name) {
  if (const auto function = find_named(kGlobals, name)) return Value::function(function);
  return Value::undefined(fmt::format("'{}' is undefined", name));
}

}  // namespace quire::jinja
