#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "selftest/reference.h"

// What `adjust_logits` promises, in plain float64.
namespace quire::test {

using Tokens = std::vector<int32_t>;

// One row's state and rules.
struct RuleCase {
  std::string name;
  Tokens prompt = {1};
  Tokens output;
  std::optional<std::set<int32_t>> mask;  // what it allows
  Tokens allowed;
  std::map<int32_t, float> bias;
  float repetition = 1;
  float frequency = 0;
  float presence = 0;
  std::vector<Tokens> bad_words;
  int min_tokens = 0;
  Tokens stops;
  int budget = -1;
  Tokens start;
  Tokens end;

  Tokens history() const {
    Tokens all = prompt;
    all.insert(all.end(), output.begin(), output.end());
    return all;
  }
};

template <class Kept>
std::vector<double> only(ConstRow logits, const Kept& kept) {
  std::vector<double> result(logits.size(), -kInfinity);
  for (const int32_t token : kept) result[token] = logits[token];
  return result;
}

// `masked` has had the mask applied.
std::vector<double> apply_rules(const std::vector<double>& masked, const RuleCase& c);

}  // namespace quire::test
