#pragma once

#include <string>
#include <string_view>

#include "profile/timeline.h"

namespace quire::profile {

// A table of the kinds of step, then one of the ops of each common kind.
std::string report(const Summary& summary, std::string_view device, const Rates& rates);

// The samples of each common kind, in Chrome's trace-event JSON.
std::string trace(const Summary& summary);

}  // namespace quire::profile
