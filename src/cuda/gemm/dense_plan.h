#pragma once

#include <utility>

#include "cuda/sm90/dense_gemm.h"

namespace quire::cuda {

// Chooses a dense product's tiles and clusters from a model of its time. The choice changes no result.
class DensePlanner {
 public:
  struct Timed {
    sm90::DensePlan plan;
    double microseconds = 0;
  };

  DensePlanner(int processors, sm90::PlanAdjuster adjust)
      : processors_(processors), fours_(sm90::resident_clusters(4)), adjust_(std::move(adjust)) {}

  Timed plan(const sm90::DenseGemm& gemm) const;

 private:
  bool suits(const sm90::DenseGemm& gemm, const sm90::DensePlan& plan) const;
  // Fills in a plan that has its tile and its cluster's shape.
  sm90::DensePlan complete(const sm90::DenseGemm& gemm, sm90::DensePlan plan) const;
  void place(const sm90::DenseGemm& gemm, sm90::DensePlan& plan) const;
  void adjust(const sm90::DenseGemm& gemm, sm90::DensePlan& plan) const;
  static double estimate(const sm90::DenseGemm& gemm, const sm90::DensePlan& plan);
  sm90::DensePlan plan_few(const sm90::DenseGemm& gemm) const;

  int processors_;
  int fours_;  // clusters of four that run at once: they cannot use every multiprocessor
  sm90::PlanAdjuster adjust_;
};

}  // namespace quire::cuda
