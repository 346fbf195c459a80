#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace quire::text {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

inline bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

// The length of the character that starts with this byte, or 0 if none does.
inline size_t character_length(char first) {
  const auto byte = static_cast<uint8_t>(first);
  return byte < 0x80 ? 1 : byte < 0xC2 ? 0 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : byte < 0xF5 ? 4 : 0;
}

inline size_t count_characters(std::string_view text) {
  size_t count = 0;
  for (const char byte : text) count += is_continuation(byte) ? 0 : 1;
  return count;
}

// Whether `next` can follow `start`, the first bytes of a character.
bool continues(std::string_view start, char next);

// The length of the longest prefix that is valid UTF-8.
size_t valid_length(std::string_view text);

// Reads the character at `at` in valid UTF-8, and moves past it.
char32_t read_character(std::string_view text, size_t& at);

// Of valid UTF-8. Empty if the text is.
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);

void append_character(std::string& text, char32_t character);

}  // namespace quire::text
