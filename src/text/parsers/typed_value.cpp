#include "text/parsers/typed_value.h"

#include <algorithm>

#include "text/parsers/json_scanner.h"
#include "text/parsers/python_literal.h"

namespace quire::parsers {
namespace {

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

bool is_in_any_case(std::string_view text, std::string_view word) {
  return std::ranges::equal(text, word, [](char byte, char letter) { return (byte | 0x20) == letter; });
}

}  // namespace

std::string typed_value(std::string_view text, Types types) {
  const auto allows = [&](Types some) { return (types & some) != 0; };
  // Where a string is allowed too, only the usual spelling of another type is taken as that: 00501 is a postal code.
  const bool lenient = !allows(kString | kTrimmed);
  const std::string_view bare = trimmed(text);

  if (allows(kNull) && (is_in_any_case(bare, "null") || (lenient && bare == "None"))) return "null";
  if (const auto number = number_to_json(bare); number && (lenient || number == bare)) {
    if (allows(kNumber) || (allows(kInteger) && number->find_first_of(".eE") == std::string::npos)) return *number;
  }
  if (allows(kBoolean)) {
    if (is_in_any_case(bare, "true") || (lenient && bare == "1")) return "true";
    if (is_in_any_case(bare, "false") || (lenient && bare == "0")) return "false";
  }
  const bool structure = allows(kStructure) && (bare.starts_with('[') || bare.starts_with('{'));
  if (structure || lenient) {
    if (const auto json = as_json(bare)) return *json;
  }
  if (structure) {
    if (const auto json = python_to_json(bare)) return *json;
  }
  return quote(allows(kTrimmed) && !allows(kString) ? bare : text);
}

}  // namespace quire::parsers
