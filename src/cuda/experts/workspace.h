#pragma once

#include <cstdint>

#include "backend/backend.h"
#include "cuda/experts/plan.h"
#include "cuda/experts/routing.h"

namespace quire::cuda {

// The memory that all layers of experts share. More tokens than it holds are taken in several passes.
class ExpertsWorkspace {
 public:
  // Each has a row for every pick of a pass.
  struct Rows {
    Activation gathered;   // the first product's input
    Tensor activated;      // its output
    Activation converted;  // the second's input, which is `activated` unless that must be rounded or reordered
    Tensor results;        // in the memory of `gathered`
  };

  explicit ExpertsWorkspace(Backend& backend) : backend_(backend) {}

  // Makes room for a mixture with this second product. Memory may move, so no graph may hold the op yet.
  void reserve(const Choice& down);

  int most_tokens(const Choice& up, const Choice& down, int top_k) const;
  Rows rows(const ExpertsProblem& problem) const;
  RouteArgs tables(const ExpertsProblem& problem, const ExpertsPlan& plan) const;

 private:
  struct Tables;

  Backend& backend_;
  Buffer rows_;
  Buffer tables_;
  Buffer members_;
};

}  // namespace quire::cuda
