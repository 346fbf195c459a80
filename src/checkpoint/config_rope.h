#pragma once

#include "checkpoint/config.h"
#include "checkpoint/json.h"

namespace quire::checkpoint {

// Sets `rope` and `sliding_rope`, and lengthens `max_positions` if the scaling does. The sizes and windows come first.
void read_ropes(const PatchedJson& json, ModelConfig& config);

}  // namespace quire::checkpoint
