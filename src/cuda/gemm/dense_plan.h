#pragma once

#include "cuda/sm90/dense_gemm.h"

namespace quire::cuda {

// The tiles and clusters that should take the least time. The choice changes no result.
sm90::DensePlan plan_dense(const sm90::DenseGemm& gemm, int processors);

extern void (*g_hook)(const sm90::DenseGemm&, sm90::DensePlan&);  // EXPERIMENT
extern int g_knobs[8];  // EXPERIMENT
}  // namespace quire::cuda
