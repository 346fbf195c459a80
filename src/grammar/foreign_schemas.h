#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string_view>

#include "grammar/xgrammar.h"

// The places where a schema would reach xgrammar's own converter, which passes over keywords in silence.
namespace quire::grammar {

// Throws RequestError, naming the keyword, unless that converter enforces the whole schema.
void check_convertible(const nlohmann::ordered_json& schema);

// Replaces each `%json` by a reference to our own grammar for its schema.
Source translate_lark(std::string_view text);

}  // namespace quire::grammar
