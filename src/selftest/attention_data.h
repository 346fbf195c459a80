#pragma once

#include <span>
#include <string>
#include <vector>

#include "selftest/attention_terms.h"

namespace quire::test {

// All that decides what attention must give.
struct Problem {
  AttentionDesc layer;  // without a block size
  float soft_cap = 0;
  bool sinks = false;
  std::vector<Shape> shapes;
  int chunk = 0;   // if not 0, the only sequence's new tokens come in steps of this many
  int stride = 1;  // the reference has about one token in so many, and those at the ends of each step
  double value_mean = 0;
};

// Attention's result for all new tokens, in host memory.
struct Output {
  Tensor values;
  const float* scales = nullptr;
  ActFormat format;
};

struct Verdict {
  double error = 0;     // relative L2, of the worst sequence; infinite for a NaN
  std::string failure;  // empty if it passed
};

// A problem's inputs, and its float64 result. Queries, keys and values land exactly on what their types can hold, so
// one set serves every tier, block size and output format.
class AttentionData {
 public:
  static constexpr int kPadding = 3;

  // Reuses the memory of the last problem.
  void make(const Problem& problem);

  const Problem& problem() const { return problem_; }
  const Scoring& scoring() const { return scoring_; }
  int cached_tokens() const { return cached_tokens_; }
  int new_tokens() const { return static_cast<int>(rows_.size()); }
  // For `rope_store` with no rotation: the cached tokens of all sequences, their new ones, and kPadding rows of NaN.
  std::span<const std::byte> qkv() const { return qkv_; }

  // `allowed` has each output's bound on the error of a sequence.
  std::vector<Verdict> judge(std::span<const Output> outputs, std::span<const double> allowed) const;

 private:
  struct TokenError;

  void make_token(const Place& place, bool has_query, Row kept_query, std::byte* out);
  TokenError measure(const Output& output, int token, double allowed) const;
  Verdict conclude(std::span<const TokenError> errors, double allowed) const;

  Problem problem_;
  Scoring scoring_;
  int cached_tokens_ = 0;
  std::vector<int> rows_;  // each new token's in `want_`, or -1
  std::vector<std::byte> qkv_;
  Matrix queries_;
  Matrix keys_;
  Matrix values_;
  Matrix want_;
};

}  // namespace quire::test
