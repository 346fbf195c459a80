// The methods of Python's str, list and dict.

#include <algorithm>

#include "base/error.h"
#include "jinja/budget.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/unicode.h"

namespace quire::jinja {
namespace {

using Method = Filter;
constexpr size_t kNowhere = std::string_view::npos;

template <auto kStrip>
Value stripped(const Value& self, const Args& args) {
  const auto [set] = args.bind("chars");
  return Value::string(kStrip(self.text(), set.given() ? std::optional(set.text_or("")) : std::nullopt),
                       self.is_markup());
}

template <Case kCase>
Value cased(const Value& self, const Args& args) {
  args.bind();
  return Value::string(change_case(self.text(), kCase), self.is_markup());
}

template <bool (*kIs)(char32_t)>
bool is_not(char32_t code) {
  return !kIs(code);
}

// Whether some character is `kWanted` and none is `kRefused`.
template <bool (*kWanted)(char32_t), bool (*kRefused)(char32_t) = is_not<kWanted>>
Value classify(const Value& self, const Args& args) {
  args.bind();
  bool found = false;
  for (std::string_view rest = self.text(); !rest.empty();) {
    const char32_t code = decode(pop_character(rest));
    if (kRefused(code)) return Value::boolean(false);
    found |= kWanted(code);
  }
  return Value::boolean(found);
}

bool is_letter_or_digit(char32_t code) { return is_letter(code) || is_digit(code); }

// The part of a string that a search's `start` and `end` select, and what is sought in it.
struct Search {
  Value window, sought;
  size_t skipped;  // characters before the window

  Search(const Value& self, const Args& args) : window(self), skipped(0) {
    const auto [sub, start, end] = args.bind("sub", "start", "end");
    sought = sub.value();
    if (start.given() || end.given()) {
      window = get_slice(self, start.value(), end.given() ? end.value() : Value(), {});
      if (start.given()) skipped = length(get_slice(self, {}, start.value(), {}));
    }
  }
};

template <bool kAtEnd>
Value has_affix(const Value& self, const Args& args) {
  const Search search(self, args);
  const std::string& text = search.window.text();
  for (const Value& affix : search.sought.is(Kind::tuple) ? search.sought : Value::tuple({search.sought})) {
    if (kAtEnd ? text.ends_with(affix.text()) : text.starts_with(affix.text())) return Value::boolean(true);
  }
  return Value::boolean(false);
}

template <bool kFromEnd, bool kRequired>
Value position(const Value& self, const Args& args) {
  const Search search(self, args);
  const std::string_view text = search.window.text(), sought = search.sought.text();
  const size_t at = kFromEnd ? text.rfind(sought) : text.find(sought);
  if (at == kNowhere && kRequired) fail("the substring was not found");
  return Value::integer(at == kNowhere ? Integer{-1} : search.skipped + count_characters(text.substr(0, at)));
}

Value count_substring(const Value& self, const Args& args) {
  const Search search(self, args);
  const std::string_view text = search.window.text(), sought = search.sought.text();
  if (sought.empty()) return Value::integer(count_characters(text) + 1);
  size_t count = 0;
  for (size_t at = text.find(sought); at != kNowhere; at = text.find(sought, at + sought.size())) ++count;
  return Value::integer(count);
}

// Removes and returns the run of characters that are not white space at one end of `text`.
std::string_view pop_word(std::string_view& text, bool from_end) {
  const std::string_view whole = text;
  for (std::string_view rest = text; !rest.empty(); text = rest) {
    if (is_space(decode(from_end ? pop_last_character(rest) : pop_character(rest)))) break;
  }
  return from_end ? whole.substr(text.size()) : whole.substr(0, whole.size() - text.size());
}

template <bool kFromEnd>
Value split(const Value& self, const Args& args) {
  const auto [separator, limit] = args.bind("sep", "maxsplit");
  const std::string_view mark = separator.text_or(" ");
  if (mark.empty()) fail("the separator is empty");
  std::string_view text = self.text();
  Items parts;
  for (int64_t left = limit.index_or(-1);; --left) {
    if (!separator.given()) {
      text = kFromEnd ? strip_right(text) : strip_left(text);
      if (left == 0 || text.empty()) break;
      parts.push_back(Value::string(pop_word(text, kFromEnd)));
      continue;
    }
    const size_t at = kFromEnd ? text.rfind(mark) : text.find(mark);
    if (left == 0 || at == kNowhere) break;
    const std::string_view before = text.substr(0, at), after = text.substr(at + mark.size());
    parts.push_back(Value::string(kFromEnd ? after : before));
    text = kFromEnd ? before : after;
  }
  if (separator.given() || !text.empty()) parts.push_back(Value::string(text));
  if (kFromEnd) std::ranges::reverse(parts);
  return Value::list(std::move(parts));
}

template <bool kFromEnd>
Value partition(const Value& self, const Args& args) {
  const Value &mark = args.only(), nothing = Value::string("");
  const Items parts = split<kFromEnd>(self, {{Value::string(mark.text()), Value::integer(1)}}).items();
  if (parts.size() == 2) return Value::tuple({parts[0], mark, parts[1]});
  return Value::tuple({kFromEnd ? nothing : self, nothing, kFromEnd ? self : nothing});
}

Value lines(const Value& self, const Args& args) {
  Items items;
  for (const std::string_view line : split_lines(self.text(), args.bind("keepends")[0].flag_or(false))) {
    items.push_back(Value::string(line));
  }
  return Value::list(std::move(items));
}

Value replace(const Value& self, const Args& args) {
  const auto [old, replacement, count] = args.bind("old", "new", "count");
  const std::string_view sought = old.value().text(), substitute = replacement.value().text();
  std::string_view text = self.text();
  std::string out;
  for (int64_t left = count.index_or(-1); left != 0; --left) {
    const size_t at = text.find(sought);
    if (at == kNowhere) break;
    out += text.substr(0, at);
    append(out, substitute);
    text.remove_prefix(at + sought.size());
    if (!sought.empty()) continue;
    if (text.empty()) break;
    out += pop_character(text);
  }
  out += text;
  return Value::string(out);
}

Value join(const Value& self, const Args& args) {
  std::string out;
  std::string_view separator;
  for (const Value& item : iterate(args.only())) {
    append(out, std::exchange(separator, self.text()));
    append(out, item.text());
  }
  return Value::string(out);
}

template <char kAlign>
Value pad(const Value& self, const Args& args) {
  const auto [width, fill] = args.bind("width", "fillchar");
  const std::string_view filler = fill.text_or(" ");
  if (count_characters(filler) != 1) fail("the fill must be one character");
  const int64_t wanted = width.value().as_index();
  const int64_t padding = std::max<int64_t>(wanted - static_cast<int64_t>(length(self)), 0);
  const int64_t before = kAlign == '<' ? 0 : kAlign == '>' ? padding : padding / 2 + (padding & wanted & 1);
  return Value::string(repeat(filler, before) + self.text() + repeat(filler, padding - before));
}

Value pad_with_zeros(const Value& self, const Args& args) {
  std::string text = self.text();
  const size_t sign = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  return Value::string(text.insert(sign, repeat("0", args.only().as_index() - static_cast<int64_t>(length(self)))));
}

template <bool kAtEnd>
Value remove_affix(const Value& self, const Args& args) {
  const std::string_view text = self.text(), affix = args.only().text();
  if (!(kAtEnd ? text.ends_with(affix) : text.starts_with(affix))) return self;
  return Value::string(text.substr(kAtEnd ? 0 : affix.size(), text.size() - affix.size()));
}

constexpr Named<Method> kStringMethods[] = {
    {"capitalize", cased<Case::capitalized>},
    {"center", pad<'^'>},
    {"count", count_substring},
    {"endswith", has_affix<true>},
    {"find", position<false, false>},
    {"format", [](const Value& self, const Args& args) { return Value::string(format_braces(self.text(), args)); }},
    {"index", position<false, true>},
    {"isalnum", classify<is_letter_or_digit>},
    {"isalpha", classify<is_letter>},
    {"isdigit", classify<is_digit>},
    {"islower", classify<is_lower, is_upper>},
    {"isspace", classify<is_space>},
    {"isupper", classify<is_upper, is_lower>},
    {"join", join},
    {"ljust", pad<'<'>},
    {"lower", cased<Case::lower>},
    {"lstrip", stripped<strip_left>},
    {"partition", partition<false>},
    {"removeprefix", remove_affix<false>},
    {"removesuffix", remove_affix<true>},
    {"replace", replace},
    {"rfind", position<true, false>},
    {"rindex", position<true, true>},
    {"rjust", pad<'>'>},
    {"rpartition", partition<true>},
    {"rsplit", split<true>},
    {"rstrip", stripped<strip_right>},
    {"split", split<false>},
    {"splitlines", lines},
    {"startswith", has_affix<false>},
    {"strip", stripped<strip>},
    {"title", cased<Case::title>},
    {"upper", cased<Case::upper>},
    {"zfill", pad_with_zeros},
};

Value copy(const Value& self, const Args& args) {
  args.bind();
  return self;
}

Value count_item(const Value& self, const Args& args) {
  return Value::integer(std::ranges::count_if(self, [&](const Value& item) { return equal(item, args.only()); }));
}

Value index_of_item(const Value& self, const Args& args) {
  const auto found = std::ranges::find_if(self, [&](const Value& item) { return equal(item, args.only()); });
  if (found == self.end()) fail("{} is not in the list", repr(args.only()));
  return Value::integer(found - self.begin());
}

constexpr Named<Method> kListMethods[] = {{"copy", copy}, {"count", count_item}, {"index", index_of_item}};

Value get(const Value& self, const Args& args) {
  const auto [key, fallback] = args.bind("key", "default");
  const Value* found = find(self.entries(), key.value());
  return found ? *found : fallback.passed ? fallback.value() : Value();
}

template <bool kKeys, bool kValues>
Value view(const Value& self, const Args& args) {
  args.bind();
  Items items;
  for (const auto& [key, value] : self.entries()) {
    items.push_back(kKeys && kValues ? Value::tuple({key, value}) : kKeys ? key : value);
  }
  return Value::sequence(Kind::view, std::move(items), !kValues ? "dict_keys" : !kKeys ? "dict_values" : "dict_items");
}

constexpr Named<Method> kDictMethods[] = {{"copy", copy},
                                          {"get", get},
                                          {"items", view<true, true>},
                                          {"keys", view<true, false>},
                                          {"values", view<false, true>}};

bool is_mutator(const Value& self, std::string_view name) {
  constexpr std::string_view kOfList[] = {"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"};
  constexpr std::string_view kOfDict[] = {"clear", "pop", "popitem", "setdefault", "update"};
  return (self.is(Kind::list) && std::ranges::count(kOfList, name) > 0) ||
         (self.is(Kind::dict) && std::ranges::count(kOfDict, name) > 0);
}

}  // namespace

std::optional<Value> find_method(const Value& self, std::string_view name) {
  if (is_mutator(self, name)) {
    return Value::undefined(fmt::format("'{}' would change a {}, which a template may not do", name, self.type_name()));
  }
  const Method method = self.is(Kind::string) ? find_named(kStringMethods, name)
                        : self.is(Kind::dict) ? find_named(kDictMethods, name)
                        : self.is_indexed()   ? find_named(kListMethods, name)
                                              : nullptr;
  if (!method) return std::nullopt;
  const auto bound = [self, method](const Args& args) {
    if (self.is(Kind::string)) Budget::spend_steps(self.text().size() / 64);
    return method(self, args);
  };
  return Value::function(bound, self);
}

Value call_method(const Value& self, std::string_view name, const Args& args) {
  const std::optional<Value> method = find_method(self.defined(), name);
  if (!method) fail("the {} has no '{}'", self.type_name(), name);
  return method->call(args);
}

}  // namespace quire::jinja
