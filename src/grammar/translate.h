#pragma once

#include <string>

#include "grammar/spec.h"
#include "grammar/xgrammar.h"

namespace quire::grammar {

// Checks a spec and puts it in a form that xgrammar enforces in full. Throws RequestError.
Source translate(const GrammarSpec& spec);

}  // namespace quire::grammar
