#pragma once

#include <cstdint>
#include <vector>

#include "grammar/regex.h"
#include "grammar/rules.h"

namespace quire::grammar {

// Adds a rule for the texts that meet all the conditions and have a length in this range, with a rule for each state of
// their automaton. If `in_json`, it is for a string after its opening quote. Throws RequestError if there are too many.
int add_intersection(Rules& rules, const std::vector<Condition>& conditions, int64_t shortest, int64_t longest,
                     bool in_json);

}  // namespace quire::grammar
