#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// A byte-level vocabulary spells each byte as a visible character: itself if it is one in Latin-1, or else the next
// unused one from U+0100. So a space is "Ġ".
namespace quire::text {

inline constexpr auto kLetterOfByte = [] {
  std::array<char32_t, 256> letters{};
  char32_t unused = 0x100;
  for (char32_t byte = 0; byte < letters.size(); ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = visible ? byte : unused++;
  }
  return letters;
}();

// -1 for a character that is not in the alphabet.
inline constexpr auto kByteOfLetter = [] {
  std::array<int16_t, 0x144> bytes{};
  bytes.fill(-1);
  for (size_t byte = 0; byte < kLetterOfByte.size(); ++byte) bytes[kLetterOfByte[byte]] = static_cast<int16_t>(byte);
  return bytes;
}();

}  // namespace quire::text
