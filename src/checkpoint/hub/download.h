#pragma once

#include <span>
#include <string_view>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/client.h"

namespace quire::checkpoint {

// Brings those of `names` that the commit's snapshot lacks into it, several at a time. `subject` is for the log.
void download(const HubClient& hub, const RepoCache& cache, const std::string& commit,
              std::span<const std::string> names, std::string_view subject);

}  // namespace quire::checkpoint
