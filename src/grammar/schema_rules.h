#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <optional>
#include <string>

#include "grammar/unique_strings.h"

namespace quire::grammar {

inline constexpr int64_t kMaxWhitespace = 33;  // characters in a row: a line break and an indent of 32

// EBNF for JSON texts that satisfy the schema. `whitespace` is a regular expression for what may stand between their
// tokens; the default is a space, or a line break and an indent. Throws RequestError. `uniqueItems` on free
// strings is accepted only with `outline`, by which the caller must then enforce it.
//
// xgrammar has a converter of its own, but that one passes over keywords that it cannot enforce or that stand beside
// $ref or anyOf, and lets raw control characters into a string with a length.
std::string schema_to_ebnf(const nlohmann::ordered_json& schema, const std::optional<std::string>& whitespace,
                           int64_t max_whitespace = kMaxWhitespace, Outline* outline = nullptr);

}  // namespace quire::grammar
