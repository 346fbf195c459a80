#pragma once

#include "cuda/sm90/dense_gemm.h"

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

 private:
  // Fills in a plan that has its tile and its cluster's shape.
  sm90::DensePlan complete(const sm90::DenseGemm& gemm, sm90::DensePlan plan) const;
  static double estimate(const sm90::DenseGemm& gemm, const sm90::DensePlan& plan);
  sm90::DensePlan plan_few(const sm90::DenseGemm& gemm) const;

  int processors_;
  int fours_;  // clusters of four that run at once: they cannot use every multiprocessor
};

}  // namespace quire::cuda
