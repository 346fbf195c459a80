#include "server/json_text.h"

#include <fmt/format.h>

#include <iterator>

#include "text/utf8.h"

namespace quire {
namespace {

// Legal in JSON, but clients that split a stream with Python's `splitlines` would end an event at them.
constexpr bool is_line_break(char32_t character) {
  return character == 0x85 || character == 0x2028 || character == 0x2029;
}

void append_valid(std::string& out, std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    const char32_t character = text::read_character(text, at);
    if (character == '"' || character == '\\') {
      out += {'\\', text[start]};
    } else if (character == '\n') {
      out += "\\n";
    } else if (character < 0x20 || is_line_break(character)) {
      fmt::format_to(std::back_inserter(out), "\\u{:04x}", static_cast<uint32_t>(character));
    } else {
      out += text.substr(start, at - start);
    }
  }
}

}  // namespace

void append_json_string(std::string& out, std::string_view text) {
  out += '"';
  for (;;) {
    const size_t valid = text::valid_length(text);
    append_valid(out, text.substr(0, valid));
    text.remove_prefix(valid);
    if (text.empty()) break;
    size_t broken = 1;  // one mark for all that there is of a character
    while (broken < text.size() && broken < text::character_length(text[0]) &&
           text::continues(text.substr(0, broken), text[broken])) {
      ++broken;
    }
    out += text::kReplacementCharacter;
    text.remove_prefix(broken);
  }
  out += '"';
}

std::string json_string(std::string_view text) {
  std::string out;
  append_json_string(out, text);
  return out;
}

void append_number(std::string& out, int64_t number) {
  const fmt::format_int digits(number);
  out.append(digits.data(), digits.size());
}

void append_items(std::string& items, std::span<const int32_t> numbers) {
  for (const int32_t number : numbers) append_number(next_item(items), number);
}

std::string error_json(int status, std::string_view type, std::string_view message, std::string_view param) {
  return fmt::format(R"({{"error":{{"message":{},"type":"{}","param":{},"code":{}}}}})", json_string(message), type,
                     param.empty() ? "null" : json_string(param), status);
}

}  // namespace quire
