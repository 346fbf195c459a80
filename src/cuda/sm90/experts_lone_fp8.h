#pragma once

#include <cuda_runtime_api.h>

#include "backend/backend.h"

namespace quire::cuda::sm90 {

// The whole op in two launches, for dense FP8 weights whose inputs have static scales. `activated` is E4M3, with a row
// for each pick. The problem must be one that `can_be_lone`.
void launch_lone_fp8(const ExpertsArgs& args, const Tensor& activated, int processors, cudaStream_t stream);

}  // namespace quire::cuda::sm90
