#include "jinja/print.h"

#include <cmath>

#include "base/error.h"
#include "jinja/budget.h"
#include "jinja/operators.h"
#include "jinja/unicode.h"

namespace quire::jinja {
namespace {

std::string real_repr(double number) {
  if (std::isnan(number)) return "nan";
  // fmt, like Python, writes the shortest digits that read back, with an exponent below 1e-4 and from 1e16.
  std::string text = fmt::format("{}", number);
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

void append_quoted(std::string& out, std::string_view text) {
  const char quote = text.find('\'') != text.npos && text.find('"') == text.npos ? '"' : '\'';
  out += quote;
  while (!text.empty()) {
    const std::string_view character = pop_character(text);
    const uint32_t code = decode(character);
    if (character[0] == quote || code == '\\') out += '\\';
    if (code == '\n' || code == '\r' || code == '\t') {
      out += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (is_printable(code)) {
      out += character;
    } else {
      out += fmt::format(fmt::runtime(code < 0x100 ? "\\x{:02x}" : code < 0x10000 ? "\\u{:04x}" : "\\U{:08x}"), code);
    }
  }
  out += quote;
}

void append_repr(std::string& out, const Value& value, int depth) {
  if (depth > kMaxValueDepth) fail("a namespace that holds itself cannot be printed");
  const auto enclose = [&](std::string_view open, std::string_view close) {
    append(out, open);
    std::string_view comma;
    if (value.has_items()) {
      for (const Value& item : value) {
        out += std::exchange(comma, ", ");
        append_repr(out, item, depth + 1);
      }
    } else {
      for (const auto& [key, item] : value.entries()) {
        out += std::exchange(comma, ", ");
        append_repr(out, key, depth + 1);
        out += ": ";
        append_repr(out, item, depth + 1);
      }
    }
    out += close;
  };
  switch (value.kind()) {
    case Kind::undefined: return append(out, "Undefined");
    case Kind::none: return append(out, "None");
    case Kind::boolean: return append(out, value.truthy() ? "True" : "False");
    case Kind::integer: return append(out, fmt::format("{}", value.as_integer()));
    case Kind::real: return append(out, real_repr(value.as_real()));
    case Kind::string:
      if (value.is_markup()) out += "Markup(";
      append_quoted(out, value.text());
      return append(out, value.is_markup() ? ")" : "");
    case Kind::list: return enclose("[", "]");
    case Kind::tuple: return enclose("(", value.items().size() == 1 ? ",)" : ")");
    case Kind::range: return append(out, value.label());
    case Kind::view: return enclose(value.label() + "([", "])");
    case Kind::dict: return enclose("{", "}");
    case Kind::space: return enclose("<Namespace {", "}>");
    case Kind::generator:  // for these Python prints an address
    case Kind::loop:
    case Kind::function: return append(out, fmt::format("<{}>", value.type_name()));
  }
}

void append_json_string(std::string& out, std::string_view text, bool ascii) {
  constexpr std::string_view kSpecial = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
  out += '"';
  while (!text.empty()) {
    const std::string_view character = pop_character(text);
    const uint32_t code = decode(character);
    if (code >= ' ' && code != '"' && code != '\\' && (!ascii || code < 0x7F)) {
      out += character;
    } else if (const size_t special = kSpecial.find(character); special != kSpecial.npos) {
      out += {'\\', kLetters[special]};
    } else if (code < 0x10000) {
      out += fmt::format("\\u{:04x}", code);
    } else {
      out += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
    }
  }
  append(out, "\"");
}

std::string json_scalar(const Value& value) {
  if (value.is(Kind::none)) return "null";
  if (value.is(Kind::boolean)) return value.truthy() ? "true" : "false";
  if (!value.is_number()) value.fail_expected("something that JSON can hold");
  if (std::isnan(value.as_real())) return "NaN";
  if (std::isinf(value.as_real())) return value.as_real() < 0 ? "-Infinity" : "Infinity";
  return repr(value);
}

void append_json(std::string& out, const Value& value, const JsonStyle& style, int depth) {
  const bool is_dict = value.is(Kind::dict);
  if (value.is(Kind::string)) return append_json_string(out, value.text(), style.ascii);
  if (!is_dict && !value.is(Kind::list) && !value.is(Kind::tuple)) return append(out, json_scalar(value));

  const auto break_line = [&](int level) {
    if (style.indent) append(out, "\n" + repeat(*style.indent, level));
  };
  std::string_view comma;
  const auto begin_item = [&] {
    append(out, std::exchange(comma, style.comma));
    break_line(depth + 1);
  };
  out += is_dict ? '{' : '[';
  if (is_dict) {
    Entries entries = value.entries();
    if (style.sort_keys) sort_by_key(entries, false);
    for (const auto& [key, item] : entries) {
      begin_item();
      append_json_string(out, key.is(Kind::string) ? key.text() : json_scalar(key), style.ascii);
      out += style.colon;
      append_json(out, item, style, depth + 1);
    }
  } else {
    for (const Value& item : value) {
      begin_item();
      append_json(out, item, style, depth + 1);
    }
  }
  if (value.truthy()) break_line(depth);
  out += is_dict ? '}' : ']';
}

}  // namespace

void append(std::string& out, std::string_view text) {
  Budget::spend_steps(1 + text.size() / 64);
  Budget::check_text(out.size() + text.size());
  out += text;
}

std::string repeat(std::string_view text, int64_t count) {
  std::string out;
  for (; count > 0 && !text.empty(); --count) append(out, text);
  return out;
}

void append_str(std::string& out, const Value& value) {
  if (value.is(Kind::string)) return append(out, value.text());
  if (!value.is(Kind::undefined)) append_repr(out, value, 0);
}

std::string str(const Value& value) {
  std::string out;
  append_str(out, value);
  return out;
}

std::string repr(const Value& value) {
  std::string out;
  append_repr(out, value, 0);
  return out;
}

Value as_string(const Value& value) { return value.is(Kind::string) ? value : Value::string(str(value)); }

Value escape(const Value& value) {
  if (value.is_markup()) return value;
  std::string out;
  for (const char c : str(value)) {
    switch (c) {
      case '&': out += "&amp;"; break;
      case '<': out += "&lt;"; break;
      case '>': out += "&gt;"; break;
      case '"': out += "&#34;"; break;
      case '\'': out += "&#39;"; break;
      default: out += c;
    }
  }
  return Value::string(out, true);
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string out;
  append_json(out, value, style, 0);
  return out;
}

}  // namespace quire::jinja
