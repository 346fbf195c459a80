#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "backend/backend.h"
#include "backend/tracer.h"
#include "cuda/sm90/dense_tiles.h"

namespace quire::cuda {

struct ExpertsPlan;

struct Options {
  std::optional<KernelTier> tier;  // empty: the best that the GPU can run
  // For the test that shows why not: attention with FP8 queries leaves its sums in the tensor cores. Only for heads of
  // 128 and an E4M3 cache.
  bool short_sums = false;
  bool batch_invariant = false;  // see backend/ops.h
  bool always_share = false;  // for tests: attention reads a shared prefix once even in a batch too small to gain by it
  sm90::PlanAdjuster adjust_plan;  // for the search for better plans; one that cannot run makes its op throw Error
  std::function<void(ExpertsPlan&)> adjust_experts;  // likewise, to one of `list_plans`
};

// Whether this build has CUDA and the machine has an NVIDIA GPU. One that cannot be used, say for an old driver,
// counts: `make_backend` then gives the reason, so that nobody lands on the CPU unawares.
bool available();

// On the first visible GPU. Throws Error with the remedy if there is none, or the driver or a library is missing.
std::unique_ptr<Backend> make_backend(const Options& options = {});

// For the GPU that a back end has opened, before that captures any graph. Throws Error if CUPTI is missing.
std::unique_ptr<Tracer> make_tracer(const DeviceInfo& gpu);

}  // namespace quire::cuda
