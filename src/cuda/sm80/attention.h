#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/ops.h"

// Paged attention on `mma.sync` and `cp.async`, for Ampere and everything after it.
namespace quire::cuda::sm80 {

AttentionChoice select_attention(const AttentionDesc& layer);
int64_t attention_workspace(const AttentionDesc& layer, int seqs, int tokens, int processors);

void launch(const PlanAttentionArgs& args, int processors, cudaStream_t stream);
// The output is wide or fp8_static.
void launch(const AttendArgs& args, int processors, cudaStream_t stream);

}  // namespace quire::cuda::sm80
