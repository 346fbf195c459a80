#pragma once

#include <optional>

#include "cuda/sm90/dense_gemm.h"
#include "cuda/sm90/thin_gemm.h"

namespace quire::cuda {

// Chooses a dense product's tiles and clusters from a model of its time. The choice changes no result.
class DensePlanner {
 public:
  struct Timed {
    sm90::DensePlan plan;
    double microseconds = 0;
  };

  explicit DensePlanner(int processors) : processors_(processors), fours_(sm90::resident_clusters(4)) {}

  Timed plan(const sm90::DenseGemm& gemm) const;
  // If the product has few enough tokens.
  std::optional<sm90::ThinPlan> plan_thin(const sm90::DenseGemm& gemm) const;

 private:
  Timed estimate(const sm90::DenseGemm& gemm, sm90::DensePlan plan) const;

  int processors_;
  int fours_;  // clusters of four that run at once: they cannot use every multiprocessor
};

extern void (*g_hook)(sm90::DenseGemm&, sm90::DensePlan&);  // EXPERIMENT
extern bool (*g_thin)(const sm90::DenseGemm&, sm90::ThinPlan&);  // EXPERIMENT
extern int g_knobs[8];  // EXPERIMENT
}  // namespace quire::cuda
