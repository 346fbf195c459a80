#include "text/unicode.h"

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "text/utf8.h"

namespace quire::text {
namespace {

using namespace std::string_view_literals;

#include "text/unicode_tables.inc"

// A Hangul syllable is a leading consonant, a vowel and perhaps a trailing consonant. Trail 0 stands for none.
constexpr char32_t kFirstSyllable = 0xAC00, kFirstLead = 0x1100, kFirstVowel = 0x1161, kNoTrail = 0x11A7;
constexpr char32_t kLeads = 19, kVowels = 21, kTrails = 28, kSyllables = kLeads * kVowels * kTrails;

bool within(char32_t character, char32_t first, char32_t count) {
  return character >= first && character - first < count;
}

uint64_t pair_key(char32_t first, char32_t second) { return uint64_t{first} << 32 | second; }

template <class Visit>
void for_each_record(std::u32string_view table, const Visit& visit) {
  while (!table.empty()) {
    const size_t end = table.find(U'\0');
    visit(table[0], table.substr(1, end - 1));
    table.remove_prefix(end + 1);
  }
}

struct Tables {
  // Spares most characters every hash lookup.
  struct Traits {
    uint8_t combining_class = 0;
    bool decomposes = false;
    bool ends_composition = false;
  };

  Tables() {
    const auto read_decompositions = [&](std::u32string_view table, auto& map) {
      for_each_record(table, [&](char32_t character, std::u32string_view parts) {
        map[character] = parts;
        all_traits[character].decomposes = true;
      });
    };
    read_decompositions(kCanonical, canonical);
    compatible = canonical;
    read_decompositions(kCompatible, compatible);
    for_each_record(kCompositions, [&](char32_t character, std::u32string_view parts) {
      compositions[pair_key(parts[0], parts[1])] = character;
      all_traits[parts[1]].ends_composition = true;
    });
    for_each_record(kCombiningClasses, [&](char32_t number, std::u32string_view members) {
      for (const char32_t member : members) all_traits[member].combining_class = static_cast<uint8_t>(number);
    });
    for_each_record(kLowerCase, [&](char32_t character, std::u32string_view lower) { lower_case[character] = lower; });
  }

  Traits traits(char32_t character) const { return character < all_traits.size() ? all_traits[character] : Traits{}; }
  int combining_class(char32_t character) const { return traits(character).combining_class; }

  // Zero if the two do not compose.
  char32_t composite(char32_t first, char32_t second) const {
    if (within(first, kFirstLead, kLeads) && within(second, kFirstVowel, kVowels)) {
      return kFirstSyllable + ((first - kFirstLead) * kVowels + (second - kFirstVowel)) * kTrails;
    }
    if (within(second, kNoTrail + 1, kTrails - 1) && within(first, kFirstSyllable, kSyllables) &&
        (first - kFirstSyllable) % kTrails == 0) {
      return first + (second - kNoTrail);
    }
    if (!traits(second).ends_composition) return 0;
    const auto found = compositions.find(pair_key(first, second));
    return found == compositions.end() ? 0 : found->second;
  }

  std::vector<Traits> all_traits = std::vector<Traits>(0x30000);
  std::unordered_map<char32_t, std::u32string_view> canonical, compatible, lower_case;
  std::unordered_map<uint64_t, char32_t> compositions;
};

const Tables& shared_tables() {
  static const Tables tables;
  return tables;
}

std::u32string decompose(const Tables& tables, std::string_view text, bool compatibility) {
  const auto& decompositions = compatibility ? tables.compatible : tables.canonical;
  std::u32string out;
  out.reserve(text.size());
  for (size_t at = 0; at < text.size();) {
    const char32_t character = read_character(text, at);
    const auto found = tables.traits(character).decomposes ? decompositions.find(character) : decompositions.end();
    if (found != decompositions.end()) {
      out += found->second;
    } else if (within(character, kFirstSyllable, kSyllables)) {
      const char32_t index = character - kFirstSyllable;
      out.push_back(kFirstLead + index / kTrails / kVowels);
      out.push_back(kFirstVowel + index / kTrails % kVowels);
      if (index % kTrails != 0) out.push_back(kNoTrail + index % kTrails);
    } else {
      out.push_back(character);
    }
  }
  return out;
}

void order_marks(const Tables& tables, std::u32string& text) {
  const auto is_mark = [&](char32_t character) { return tables.combining_class(character) != 0; };
  const auto by_class = [&](char32_t a, char32_t b) { return tables.combining_class(a) < tables.combining_class(b); };
  for (auto end = text.begin(); end != text.end();) {
    const auto begin = std::find_if(end, text.end(), is_mark);
    end = std::find_if_not(begin, text.end(), is_mark);
    if (end - begin > 1) std::stable_sort(begin, end, by_class);
  }
}

void compose(const Tables& tables, std::u32string& text) {
  size_t kept = 0;
  size_t starter = std::u32string::npos;
  for (const char32_t character : text) {
    const int combining_class = tables.combining_class(character);
    const bool reaches_starter = starter != std::u32string::npos &&
                                 (starter + 1 == kept || tables.combining_class(text[kept - 1]) < combining_class);
    if (const char32_t composite = reaches_starter ? tables.composite(text[starter], character) : 0) {
      text[starter] = composite;
      continue;
    }
    if (combining_class == 0) starter = kept;
    text[kept++] = character;
  }
  text.resize(kept);
}

bool is_white_space(char32_t character) {
  constexpr auto kSingles = U" \x85\xA0\x1680\x2028\x2029\x202F\x205F\x3000"sv;
  return within(character, U'\t', 5) || within(character, 0x2000, 11) || kSingles.find(character) != kSingles.npos;
}

}  // namespace

std::string to_normal_form(std::string_view text, NormalForm form) {
  if (std::ranges::all_of(text, [](char byte) { return static_cast<uint8_t>(byte) < 0x80; })) return std::string(text);
  const Tables& tables = shared_tables();
  std::u32string characters = decompose(tables, text, form == NormalForm::nfkc || form == NormalForm::nfkd);
  order_marks(tables, characters);
  if (form == NormalForm::nfc || form == NormalForm::nfkc) compose(tables, characters);
  std::string out;
  out.reserve(text.size());
  for (const char32_t character : characters) append_character(out, character);
  return out;
}

std::string to_lower_case(std::string_view text) {
  const auto& lower_case = shared_tables().lower_case;
  std::string out;
  for (size_t at = 0; at < text.size();) {
    const char32_t character = read_character(text, at);
    const auto found = lower_case.find(character);
    for (const char32_t lower : found == lower_case.end() ? std::u32string_view(&character, 1) : found->second) {
      append_character(out, lower);
    }
  }
  return out;
}

std::string_view trim_left(std::string_view text) {
  for (size_t length = 0; !text.empty() && is_white_space(read_character(text, length)); length = 0) {
    text.remove_prefix(length);
  }
  return text;
}

std::string_view trim_right(std::string_view text) {
  while (!text.empty()) {
    const std::string_view last = last_character(text);
    if (!trim_left(last).empty()) break;
    text.remove_suffix(last.size());
  }
  return text;
}

std::u32string_view punctuation_characters() { return kPunctuation.substr(0, kPunctuation.size() - 1); }

}  // namespace quire::text
