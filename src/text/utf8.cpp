#include "text/utf8.h"

namespace quire::text {

bool continues(std::string_view start, char next) {
  if (!is_continuation(next)) return false;
  if (start.size() > 1) return true;
  const auto second = static_cast<uint8_t>(next);
  switch (static_cast<uint8_t>(start[0])) {
    case 0xE0: return second >= 0xA0;  // overlong
    case 0xED: return second < 0xA0;   // surrogates
    case 0xF0: return second >= 0x90;  // overlong
    case 0xF4: return second < 0x90;   // past U+10FFFF
    default: return true;
  }
}

size_t valid_length(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    const size_t length = character_length(text[at]);
    if (length == 0 || length > text.size() - at) break;
    for (size_t i = 1; i < length; ++i) {
      if (!continues(text.substr(at, i), text[at + i])) return at;
    }
    at += length;
  }
  return at;
}

char32_t read_character(std::string_view text, size_t& at) {
  const size_t length = character_length(text[at]);
  char32_t character = static_cast<uint8_t>(text[at++]);
  if (length > 1) character &= 0x7FU >> length;
  for (size_t i = 1; i < length; ++i) character = character << 6 | (static_cast<uint8_t>(text[at++]) & 0x3F);
  return character;
}

std::string_view first_character(std::string_view text) {
  return text.empty() ? text : text.substr(0, character_length(text[0]));
}

std::string_view last_character(std::string_view text) {
  if (text.empty()) return text;
  size_t at = text.size() - 1;
  while (is_continuation(text[at])) --at;
  return text.substr(at);
}

void append_character(std::string& text, char32_t character) {
  if (character < 0x80) {
    text += static_cast<char>(character);
    return;
  }
  const int following = character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text += static_cast<char>(0xFF80U >> following | character >> (6 * following));
  for (int i = following - 1; i >= 0; --i) text += static_cast<char>(0x80 | (character >> (6 * i) & 0x3F));
}

}  // namespace quire::text
