#pragma once

#include "backend/weights.h"
#include "checkpoint/checkpoint.h"

namespace quire {

// The tiny Llama with FP8 projections: by block, or by tensor with static input scales of which no two are alike.
Checkpoint tiny_fp8(WeightFormat format);

}  // namespace quire
