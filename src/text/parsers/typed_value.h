#pragma once

#include <string>
#include <string_view>

#include "text/parsers/format.h"

namespace quire::parsers {

// The JSON for an argument written as bare text, whose schema allows `types`. What will not convert is a string.
std::string typed_value(std::string_view text, Types types);

}  // namespace quire::parsers
