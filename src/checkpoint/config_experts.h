#pragma once

#include "checkpoint/config.h"
#include "checkpoint/json.h"

namespace quire::checkpoint {

// Of a family that has them, once the config's sizes are read.
ExpertsConfig read_experts(const PatchedJson& json, const ModelConfig& config);

}  // namespace quire::checkpoint
