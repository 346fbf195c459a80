#pragma once

#include <nlohmann/json_fwd.hpp>

#include <optional>

#include "grammar/spec.h"

namespace quire {

// The one constraint in a body's `response_format`, `structured_outputs` and `guided_*` fields. Throws RequestError.
std::optional<GrammarSpec> read_grammar(const nlohmann::ordered_json& body);

}  // namespace quire
