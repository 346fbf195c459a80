#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quire::grammar {

// Inclusive ranges of code points.
using Characters = std::vector<std::pair<char32_t, char32_t>>;

Characters complement(Characters characters);

// EBNF for one of these characters, as it stands in plain text or inside a JSON string.
std::string one_of(const Characters& characters, bool in_json);

// A regular expression in the dialect of ECMAScript, less what a grammar cannot express.
struct Regex {
  enum class Kind : uint8_t { character, sequence, choice, repeat, start, end };

  // Matches a whole text. Throws RequestError.
  static Regex parse(std::string_view expression);

  // For JSON Schema, where a pattern is searched for: any text may follow one that is anchored only at its start, and
  // precede one that is anchored only at its end. Nothing if no match of such a length could be found.
  static std::optional<Regex> parse_pattern(std::string_view expression, int64_t shortest, int64_t longest);

  // Keeps only texts with a length in this range. It keeps all of those where one part of the expression varies in
  // length; several such parts get a share of the length each.
  std::optional<Regex> fit(int64_t shortest, int64_t longest) const;

  bool uses_only(std::string_view ascii) const;
  std::string ebnf(bool in_json) const;

  Kind kind = Kind::sequence;
  Characters characters;
  std::vector<Regex> parts;
  int64_t min_count = 0, max_count = 0;    // of a repeat
  int64_t min_length = 0, max_length = 0;  // in code points
};

// That a text begins, or does not begin, with a match of an expression.
struct Condition {
  Regex regex;
  bool wanted = true;
};

// Whether an expression starts with a lookahead, perhaps after '^'. Only `conditions_of` takes one that does.
bool has_lookahead(std::string_view expression);

// What a text must meet to match as a whole or, if `search`, to hold a match. Throws RequestError.
std::vector<Condition> conditions_of(std::string_view expression, bool search);

}  // namespace quire::grammar
