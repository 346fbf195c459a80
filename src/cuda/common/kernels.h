#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/ops.h"

// The kernels that any GPU can run. Each call enqueues the op that its arguments name.
namespace quire::cuda {

// Whether this binary carries code for the current device.
bool has_machine_code();

void launch(const ScatterArgs& args, cudaStream_t stream);
void launch(const GatherInputsArgs& args, cudaStream_t stream);
void launch(const TakeRowsArgs& args, cudaStream_t stream);
void launch(const CapLogitsArgs& args, cudaStream_t stream);
void launch(const AdjustLogitsArgs& args, cudaStream_t stream);
void launch(const ScoreArgs& args, cudaStream_t stream);

int64_t sample_workspace(int rows);
void launch(const SampleArgs& args, int processors, cudaStream_t stream);

// These convert to FP8, so their sources are compiled once for each tier, into namespace QUIRE_TIER.
namespace sm80 {
inline constexpr bool kStartsEarly = false;  // see `await_previous`
void launch(const QuantizeArgs& args, cudaStream_t stream);
void launch(const AddNormArgs& args, cudaStream_t stream);
void launch(const SiluMulArgs& args, cudaStream_t stream);
void launch(const ActivateArgs& args, cudaStream_t stream);
// With `inputs_done`, the batch's positions and slots may be read before the kernel ahead has ended.
void launch(const RopeStoreArgs& args, bool inputs_done, cudaStream_t stream);
}  // namespace sm80

namespace sm90 {
inline constexpr bool kStartsEarly = true;
void launch(const QuantizeArgs& args, cudaStream_t stream);
void launch(const AddNormArgs& args, cudaStream_t stream);
void launch(const SiluMulArgs& args, cudaStream_t stream);
void launch(const ActivateArgs& args, cudaStream_t stream);
void launch(const RopeStoreArgs& args, bool inputs_done, cudaStream_t stream);
}  // namespace sm90

}  // namespace quire::cuda
