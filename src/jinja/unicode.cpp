#include "jinja/unicode.h"

#include <locale.h>
#include <wctype.h>

#include <algorithm>
#include <span>

#include "base/error.h"

namespace quire::jinja {
namespace {

struct Range {
  char32_t first, last;
};

constexpr Range kSpaces[] = {{0x09, 0x0D},     {0x1C, 0x20},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680},
                             {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
constexpr Range kLineEnds[] = {{0x0A, 0x0D}, {0x1C, 0x1E}, {0x85, 0x85}, {0x2028, 0x2029}};

// Format characters and private use, which the C library prints and Python does not.
constexpr Range kInvisible[] = {{0xAD, 0xAD},       {0x600, 0x605},     {0x61C, 0x61C},     {0x6DD, 0x6DD},
                                {0x70F, 0x70F},     {0x890, 0x891},     {0x8E2, 0x8E2},     {0x180E, 0x180E},
                                {0x200B, 0x200F},   {0x202A, 0x202E},   {0x2060, 0x206F},   {0xE000, 0xF8FF},
                                {0xFEFF, 0xFEFF},   {0xFFF9, 0xFFFB},   {0x110BD, 0x110BD}, {0x110CD, 0x110CD},
                                {0x13430, 0x1343F}, {0x1BCA0, 0x1BCA3}, {0x1D173, 0x1D17A}, {0xE0000, 0xE007F},
                                {0xF0000, 0x10FFFF}};

// Latin letters whose capital is several letters. The C library maps only one to one.
struct Expansion {
  char32_t code;
  std::string_view upper, title;
};
constexpr Expansion kExpansions[] = {{U'ß', "SS", "Ss"},   {0xFB00, "FF", "Ff"},   {0xFB01, "FI", "Fi"},
                                     {0xFB02, "FL", "Fl"}, {0xFB03, "FFI", "Ffi"}, {0xFB04, "FFL", "Ffl"},
                                     {0xFB05, "ST", "St"}, {0xFB06, "ST", "St"}};

bool within(std::span<const Range> ranges, char32_t code) {
  return std::ranges::any_of(ranges, [code](Range range) { return code >= range.first && code <= range.last; });
}

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// The C library's tables for `code`, whatever the locale of the process is.
locale_t tables(char32_t code) {
  static locale_t ascii = newlocale(LC_CTYPE_MASK, "C", nullptr);
  static locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (code < 0x80) return ascii;
  if (!unicode) fail("the system has no C.UTF-8 locale, which is needed to classify non-ASCII text");
  return unicode;
}

bool is_cased(char32_t code) { return is_upper(code) || is_lower(code); }

bool is_stripped(std::string_view character, std::optional<std::string_view> set) {
  return set ? set->find(character) != std::string_view::npos : is_space(decode(character));
}

}  // namespace

std::string_view pop_character(std::string_view& text) {
  size_t size = 1;
  while (size < text.size() && is_continuation(text[size])) ++size;
  const std::string_view character = text.substr(0, size);
  text.remove_prefix(size);
  return character;
}

std::string_view pop_last_character(std::string_view& text) {
  size_t start = text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  const std::string_view character = text.substr(start);
  text = text.substr(0, start);
  return character;
}

char32_t decode(std::string_view character) {
  char32_t code = static_cast<unsigned char>(character[0]);
  if (character.size() == 1) return code;
  if (character.size() > 4) return 0xFFFD;
  code &= 0x7FU >> character.size();
  for (char byte : character.substr(1)) code = code << 6 | (byte & 0x3F);
  return code;
}

void append_utf8(std::string& out, char32_t code) {
  const int extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>((extra ? 0xFF80 >> extra : 0) | code >> (6 * extra));
  for (int i = extra - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

size_t count_characters(std::string_view text) {
  return text.empty() ? 0 : text.size() - std::ranges::count_if(text.substr(1), is_continuation);
}

size_t byte_offset(std::string_view text, size_t characters) {
  std::string_view rest = text;
  for (; characters > 0 && !rest.empty(); --characters) pop_character(rest);
  return text.size() - rest.size();
}

bool is_space(char32_t code) { return within(kSpaces, code); }

bool is_printable(char32_t code) {
  if (code < 0x80) return code >= ' ' && code != 0x7F;
  return !is_space(code) && !within(kInvisible, code) && iswprint_l(code, tables(code));
}

bool is_letter(char32_t code) { return iswalpha_l(code, tables(code)); }
bool is_digit(char32_t code) { return code >= '0' && code <= '9'; }
bool is_upper(char32_t code) { return iswupper_l(code, tables(code)); }
bool is_lower(char32_t code) { return iswlower_l(code, tables(code)); }

std::string_view strip_left(std::string_view text, std::optional<std::string_view> set) {
  for (std::string_view rest = text; !rest.empty() && is_stripped(pop_character(rest), set);) text = rest;
  return text;
}

std::string_view strip_right(std::string_view text, std::optional<std::string_view> set) {
  for (std::string_view rest = text; !rest.empty() && is_stripped(pop_last_character(rest), set);) text = rest;
  return text;
}

std::string_view strip(std::string_view text, std::optional<std::string_view> set) {
  return strip_right(strip_left(text, set), set);
}

std::string change_case(std::string_view text, Case wanted) {
  std::string out;
  for (bool in_word = false; !text.empty();) {
    const char32_t code = decode(pop_character(text));
    if (wanted == Case::upper || (wanted == Case::capitalized && out.empty()) || (wanted == Case::title && !in_word)) {
      const auto* expansion = std::ranges::find(kExpansions, code, &Expansion::code);
      if (expansion != std::end(kExpansions)) {
        out += wanted == Case::upper ? expansion->upper : expansion->title;
      } else {
        append_utf8(out, towupper_l(code, tables(code)));
      }
    } else if (code == U'İ') {
      out += "i\u0307";
    } else if (std::string_view rest = text;
               code == U'Σ' && in_word && (rest.empty() || !is_cased(decode(pop_character(rest))))) {
      out += "ς";
    } else {
      append_utf8(out, towlower_l(code, tables(code)));
    }
    in_word = is_cased(code);
  }
  return out;
}

std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends) {
  std::vector<std::string_view> lines;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t content = text.size() - rest.size();
    const char32_t code = decode(pop_character(rest));
    if (!within(kLineEnds, code)) continue;
    if (code == '\r' && rest.starts_with('\n')) rest.remove_prefix(1);
    lines.push_back(text.substr(0, keep_ends ? text.size() - rest.size() : content));
    text = rest;
  }
  if (!text.empty()) lines.push_back(text);
  return lines;
}

}  // namespace quire::jinja
