#include "text/decoder.h"

#include <charconv>
#include <utility>

#include "text/byte_alphabet.h"
#include "text/utf8.h"

namespace quire::text {
namespace {

// A token with a character from outside the alphabet, as an added one may have, stands for itself.
std::string from_byte_alphabet(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const char32_t letter = read_character(token, at);
    if (letter >= kByteOfLetter.size() || kByteOfLetter[letter] < 0) return std::string(token);
    bytes += static_cast<char>(kByteOfLetter[letter]);
  }
  return bytes;
}

std::string from_byte_fallback(std::string token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return token;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) token.assign(1, static_cast<char>(byte));
  return token;
}

}  // namespace

Decoder::Decoder(DecoderSpec spec, std::span<const std::string_view> spellings) : spec_(std::move(spec)) {
  for (const std::string_view spelling : spellings) {
    spellings_.push_back(spelling);
    bytes_.push_back(read(spelling, false));
  }
}

std::string Decoder::read(std::string_view spelling, bool is_first) const {
  std::string token(spelling);
  for (const auto& step : spec_.replacements) {
    token = step.pattern.replace(token, is_first ? step.content_in_first_token : step.content);
  }
  switch (spec_.spelling) {
    case DecoderSpec::Spelling::spaced: return is_first ? token : " " + token;
    case DecoderSpec::Spelling::byte_level: return from_byte_alphabet(token);
    case DecoderSpec::Spelling::byte_fallback: return from_byte_fallback(std::move(token));
    default: return token;
  }
}

}  // namespace quire::text
