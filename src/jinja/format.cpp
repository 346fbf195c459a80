// Python's two format languages.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "jinja/args.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/unicode.h"

namespace quire::jinja {
namespace {

constexpr int kMaxWidth = 100'000;

// How one value is to be written. A zero means "not stated".
struct Field {
  std::string_view fill = " ";
  char align = 0, sign = 0, separator = 0, type = 0;
  int width = 0, precision = -1;
};

// Removes and returns the first character of `text` if it is one of `set`.
char accept(std::string_view& text, std::string_view set) {
  if (text.empty() || set.find(text[0]) == set.npos) return 0;
  return std::exchange(text, text.substr(1))[0];
}

int read_number(std::string_view& text) {
  int number = 0;
  while (const char digit = accept(text, "0123456789")) {
    number = number * 10 + (digit - '0');
    if (number > kMaxWidth) fail("a number in a format is above {}", kMaxWidth);
  }
  return number;
}

std::string_view read_until(std::string_view& text, std::string_view set) {
  const std::string_view head = text.substr(0, text.find_first_of(set));
  text.remove_prefix(head.size());
  return head;
}

std::string write_number(const Value& value, const Field& field) {
  if (!field.type && value.is_integral()) return fmt::format("{}", value.as_integer());
  if (!field.type && field.precision < 0) return repr(value);
  const int precision = field.precision < 0 ? 6 : field.precision;
  if (std::string_view("dxXob").find(field.type) != std::string_view::npos) {
    return fmt::format(fmt::runtime(std::string("{:") + field.type + '}'), value.as_integer());
  }
  if (std::string_view("feEgG").find(field.type) != std::string_view::npos) {
    return fmt::format(fmt::runtime(std::string("{:.{}") + field.type + '}'), value.as_real(), precision);
  }
  if (field.type == '%') return fmt::format("{:.{}f}%", value.as_real() * 100, precision);
  fail("this format for a number is not supported");
}

void append_field(std::string& out, const Value& value, const Field& field) {
  std::string body;
  std::string_view sign;
  const bool is_text = field.type == 's' || (!field.type && !value.is_number());
  if (is_text) {
    body = str(value);
    if (field.precision >= 0) body.resize(byte_offset(body, field.precision));
  } else {
    body = write_number(value, field);
    sign = body[0] == '-' ? "-" : field.sign == '+' ? "+" : field.sign == ' ' ? " " : "";
    if (body[0] == '-') body.erase(0, 1);
    size_t digits = field.separator ? std::min(body.find_first_not_of("0123456789"), body.size()) : 0;
    while (digits > 3) body.insert(digits -= 3, 1, field.separator);
  }
  const int64_t padding = field.width - static_cast<int64_t>(count_characters(body) + sign.size());
  const char align = field.align ? field.align : is_text ? '<' : '>';
  const int64_t before = align == '<' ? 0 : align == '^' ? padding / 2 : padding;
  if (align == '=') out += std::exchange(sign, "");
  out += repeat(field.fill, before);
  out += sign;
  append(out, body);
  append(out, repeat(field.fill, padding - before));
}

Field read_brace_field(std::string_view text) {
  Field field;
  if (std::string_view rest = text; !rest.empty()) {
    const std::string_view fill = pop_character(rest);
    field.align = accept(rest, "<>^=");
    if (field.align) {
      field.fill = fill;
      text = rest;
    } else {
      field.align = accept(text, "<>^=");
    }
  }
  field.sign = accept(text, "+- ");
  if (accept(text, "0")) {
    field.fill = "0";
    if (!field.align) field.align = '=';
  }
  field.width = read_number(text);
  field.separator = accept(text, ",_");
  if (accept(text, ".")) field.precision = read_number(text);
  field.type = accept(text, "sdxXobfeEgG%");
  if (!text.empty()) fail("'{}' in a format is not supported", text);
  return field;
}

}  // namespace

std::string format_percent(std::string_view pattern, const Value& values) {
  const Items items = values.is(Kind::tuple) ? values.items() : Items{values};
  size_t used = 0;
  std::string out;
  for (out += read_until(pattern, "%"); accept(pattern, "%"); out += read_until(pattern, "%")) {
    if (accept(pattern, "%")) {
      out += '%';
      continue;
    }
    Value value;
    if (accept(pattern, "(")) {
      value = get_item(values, Value::string(read_until(pattern, ")"))).defined();
      accept(pattern, ")");
    } else {
      if (used == items.size()) fail("not enough arguments for the format");
      value = items[used++];
    }
    Field field{.align = '>'};
    bool zeros = false;
    while (const char flag = accept(pattern, "-+ 0")) {
      if (flag == '-') field.align = '<';
      if (flag == '+' || flag == ' ') field.sign = flag;
      zeros |= flag == '0';
    }
    field.width = read_number(pattern);
    if (accept(pattern, ".")) field.precision = read_number(pattern);
    field.type = accept(pattern, "srdixXofeEgG");
    if (!field.type) fail("'%{}' in a format is not supported", pattern.substr(0, byte_offset(pattern, 1)));
    if (field.type == 'r') {
      value = Value::string(repr(value));
      field.type = 's';
    } else if (field.type == 'd' || field.type == 'i') {
      value = Value::integer(truncate(value));
      field.type = 'd';
    }
    if (zeros && field.align == '>' && field.type != 's') {
      field.fill = "0";
      field.align = '=';
    }
    append_field(out, value, field);
  }
  // Python lets whatever it could look a name up in go unused.
  const bool may_be_unused = values.is(Kind::dict) || values.is(Kind::list) || values.is(Kind::undefined);
  if (used < items.size() && !may_be_unused) fail("too many arguments for the format");
  return out;
}

std::string format_braces(std::string_view pattern, const Args& args) {
  size_t next = 0;
  std::string out;
  for (out += read_until(pattern, "{}"); !pattern.empty(); out += read_until(pattern, "{}")) {
    const char brace = accept(pattern, "{}");
    if (accept(pattern, {&brace, 1})) {
      out += brace;
      continue;
    }
    std::string_view inside = read_until(pattern, "}");
    if (brace == '}' || !accept(pattern, "}")) fail("a brace in a format has no partner");
    std::string_view name = read_until(inside, "!:");
    const Value* found = nullptr;
    if (name.find_first_not_of("0123456789") == name.npos) {
      const size_t index = name.empty() ? next++ : read_number(name);
      if (index >= args.positional.size()) fail("not enough arguments for the format");
      found = &args.positional[index];
    } else {
      found = find(args.named, name);
      if (!found) fail("the format has no argument named '{}'", name);
    }
    Value value = *found;
    if (accept(inside, "!")) value = Value::string(accept(inside, "rs") == 'r' ? repr(value) : str(value));
    accept(inside, ":");
    append_field(out, inside.empty() ? as_string(value) : value, read_brace_field(inside));
  }
  return out;
}

}  // namespace quire::jinja
