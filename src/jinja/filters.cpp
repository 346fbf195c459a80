// The filters on strings and numbers.

#include <charconv>
#include <cmath>

#include "base/error.h"
#include "jinja/budget.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/unicode.h"

namespace quire::jinja {
namespace {

// Reads all of `text` as Python's int() or float() would.
template <class Number, class... Base>
std::optional<Number> parse(std::string_view text, Base... base) {
  text = strip(text);
  if (text.starts_with('_') || text.ends_with('_')) return std::nullopt;
  std::string digits(text.substr(text.starts_with('+') ? 1 : 0));
  std::erase(digits, '_');
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> read_real(const Value& value) {
  if (value.defined().is_number()) return value.as_real();
  return value.is(Kind::string) ? parse<double>(value.text()) : std::nullopt;
}

Value to_integer(const Value& value, const Args& args) {
  const auto [fallback, base] = args.bind("default", "base");
  if (value.is_integral()) return Value::integer(value.as_integer());
  if (const int64_t radix = base.index_or(10); value.is(Kind::string) && radix >= 2 && radix <= 36) {
    std::string_view text = strip(value.text());
    if (text.starts_with(radix == 16 ? "0x" : radix == 8 ? "0o" : radix == 2 ? "0b" : " ")) text.remove_prefix(2);
    if (const auto number = parse<int64_t>(text, static_cast<int>(radix))) return Value::integer(*number);
  }
  const std::optional<double> real = read_real(value);
  if (real && std::isfinite(*real)) return Value::integer(truncate(Value::real(*real)));
  return fallback.passed ? fallback.value() : Value::integer(0);
}

Value to_real(const Value& value, const Args& args) {
  const auto [fallback] = args.bind("default");
  const std::optional<double> real = read_real(value);
  return real || !fallback.passed ? Value::real(real.value_or(0)) : fallback.value();
}

Value absolute(const Value& value, const Args& args) {
  args.bind();
  if (value.is(Kind::real)) return Value::real(std::abs(value.as_real()));
  return apply(value.as_real() < 0 ? Operator::subtract : Operator::add, Value::integer(0), value);
}

Value round(const Value& value, const Args& args) {
  const auto [precision, method] = args.bind("precision", "method");
  const int64_t digits = precision.index_or(0);
  const std::string_view how = method.text_or("common");
  if (std::abs(digits) > 300) fail("cannot round to {} digits", digits);
  const double number = value.as_real(), scale = std::pow(10.0, static_cast<double>(digits));
  if (how == "ceil") return Value::real(std::ceil(number * scale) / scale + 0.0);
  if (how == "floor") return Value::real(std::floor(number * scale) / scale + 0.0);
  if (how != "common") fail("the method of 'round' must be common, ceil or floor");
  if (digits >= 0) {
    // Through decimal text, because scaling would round twice.
    return value.is_integral() ? Value::integer(value.as_integer())
                               : Value::real(*parse<double>(fmt::format("{:.{}f}", number, digits)));
  }
  const double unit = std::pow(10.0, static_cast<double>(-digits));
  const Value rounded = Value::real(std::nearbyint(number / unit) * unit);
  return value.is_integral() ? Value::integer(truncate(rounded)) : rounded;
}

Value or_default(const Value& value, const Args& args) {
  const auto [fallback, if_false] = args.bind("default_value", "boolean");
  if (!value.is(Kind::undefined) && (value.truthy() || !if_false.flag_or(false))) return value;
  return fallback.passed ? fallback.value() : Value::string("");
}

std::string indentation(const Value& width) {
  return width.is(Kind::string) ? width.text() : repeat(" ", width.as_index());
}

Value indent(const Value& value, const Args& args) {
  const auto [width, first, blank] = args.bind("width", "first", "blank");
  const std::string margin = indentation(width.passed ? width.value() : Value::integer(4)), text = value.text() + '\n';
  std::string out;
  if (first.flag_or(false)) out += margin;
  bool later = false;
  for (const std::string_view line : split_lines(text)) {
    if (std::exchange(later, true)) {
      out += '\n';
      if (!line.empty() || blank.flag_or(false)) append(out, margin);
    }
    out += line;
  }
  return Value::string(out, value.is_markup());
}

Value tojson(const Value& value, const Args& args) {
  const auto [ascii, width, separators, sort] = args.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ascii = ascii.flag_or(false), .sort_keys = sort.flag_or(false)};
  if (width.given()) {
    style.indent = indentation(width.value());
    style.comma.pop_back();  // no space before a line break
  }
  if (separators.given()) {
    const Items pair = iterate(separators.value()).items();
    if (pair.size() != 2) fail("'separators' must be a pair");
    style.comma = pair[0].text();
    style.colon = pair[1].text();
  }
  return Value::string(to_json(value, style));
}

Value replace(const Value& value, const Args& args) {
  const auto [old, replacement, count] = args.bind("old", "new", "count");
  return call_method(as_string(value), "replace",
                     {{as_string(old.value()), as_string(replacement.value()), Value::integer(count.index_or(-1))}});
}

// Unlike str.title, this starts a word only after white space, a hyphen or an opening bracket.
Value title(const Value& value, const Args& args) {
  args.bind();
  const std::string text = str(value);
  std::string out;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view word = rest;
    char32_t code = 0;
    do {
      code = decode(pop_character(rest));
    } while (!rest.empty() && !is_space(code) && std::u32string_view(U"-({[<").find(code) == std::u32string_view::npos);
    std::string_view tail = word.substr(0, word.size() - rest.size());
    out += change_case(pop_character(tail), Case::upper);
    out += change_case(tail, Case::lower);
  }
  return Value::string(out);
}

Value shorten(const Value& value, const Args& args) {
  const auto [limit, split_words, end, leeway] = args.bind("length", "killwords", "end", "leeway");
  const std::string_view ending = end.text_or("...");
  const int64_t wanted = limit.index_or(255), kept = wanted - static_cast<int64_t>(count_characters(ending));
  if (kept < 0) fail("the length of 'truncate' is less than that of its ending");
  if (static_cast<int64_t>(length(value)) <= wanted + leeway.index_or(5)) return value;
  std::string text = value.text().substr(0, byte_offset(value.text(), kept));
  if (!split_words.flag_or(false)) text = text.substr(0, text.rfind(' '));
  return Value::string(text.append(ending));
}

Value count_words(const Value& value, const Args& args) {
  args.bind();
  const std::string text = str(value);
  int64_t count = 0;
  bool in_word = false;
  for (std::string_view rest = text; !rest.empty();) {
    const char32_t code = decode(pop_character(rest));
    const bool was_in_word = std::exchange(in_word, is_letter(code) || is_digit(code) || code == '_');
    count += in_word && !was_in_word;
  }
  return Value::integer(count);
}

Value format(const Value& value, const Args& args) {
  if (!args.positional.empty() && !args.named.empty()) fail("'format' takes positional or named arguments, not both");
  const Value values = args.named.empty() ? Value::tuple(args.positional) : Value::dict(args.named);
  return Value::string(format_percent(str(value), values));
}

Value center(const Value& value, const Args& args) {
  return call_method(as_string(value), "center", {{Value::integer(args.bind("width")[0].index_or(80))}});
}

Value attribute(const Value& value, const Args& args) {
  const std::string& name = args.only().text();
  if (!value.is(Kind::dict)) return get_attribute(value, name);
  return find_method(value, name).value_or(Value::undefined(fmt::format("the dict has no attribute '{}'", name)));
}

Value mark_safe(const Value& value) { return Value::string(str(value), true); }

template <Value (*kFunction)(const Value&)>
Value without_arguments(const Value& value, const Args& args) {
  args.bind();
  return kFunction(value);
}

constexpr Named<Filter> kFilters[] = {
    {"abs", absolute},
    {"attr", attribute},
    {"capitalize", [](const Value& v, const Args& args) { return call_method(as_string(v), "capitalize", args); }},
    {"center", center},
    {"d", or_default},
    {"default", or_default},
    {"e", without_arguments<escape>},
    {"escape", without_arguments<escape>},
    {"float", to_real},
    {"format", format},
    {"indent", indent},
    {"int", to_integer},
    {"lower", [](const Value& v, const Args& args) { return call_method(as_string(v), "lower", args); }},
    {"replace", replace},
    {"round", round},
    {"safe", without_arguments<mark_safe>},
    {"string", without_arguments<as_string>},
    {"title", title},
    {"tojson", tojson},
    {"trim", [](const Value& v, const Args& args) { return call_method(as_string(v), "strip", args); }},
    {"truncate", shorten},
    {"upper", [](const Value& v, const Args& args) { return call_method(as_string(v), "upper", args); }},
    {"wordcount", count_words},
};

}  // namespace

Filter find_filter(std::string_view name) {
  const Filter filter = find_named(kFilters, name);
  return filter ? filter : find_sequence_filter(name);
}

Value apply_filter(std::string_view name, const Value& value, const Args& args) {
  const Filter filter = find_filter(name);
  if (!filter) fail("there is no filter named '{}'", name);
  if (value.is(Kind::string)) Budget::spend_steps(value.text().size() / 64);
  return filter(value, args);
}

}  // namespace quire::jinja
