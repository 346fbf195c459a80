#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "selftest/attention_rig.h"
#include "selftest/matrix_cases.h"
#include "selftest/watchdog.h"

namespace quire::test {

struct Tally {
  int run = 0;
  int failed = 0;
};

// What came of one tier, query type and cache type.
struct SupportRow {
  std::string device;
  Tally cases;
  int skipped = 0;
  std::string refusal;    // its cases count as failed
  double wide_error = 0;  // the worst
  double fp8_error = 0;
  std::map<int, Tally> head_sizes;
  std::map<int, Tally> block_sizes;
};

// By tier, query type and cache type, as the table spells them.
using SupportRows = std::map<std::tuple<std::string, std::string, std::string>, SupportRow>;

// Runs trials on several back ends, and prints the first failure of each kind.
class AttentionMatrix {
 public:
  explicit AttentionMatrix(std::vector<Backend*> backends) : backends_(std::move(backends)) {}

  // `exact` is AttentionRig's. Throws Error if a kernel's fault breaks the device.
  void run(std::span<const Trial> trials, bool exact);

  const SupportRows& rows() const { return rows_; }
  Tally total() const;
  // A line for each row and, after failures, how they spread over each value of each dimension.
  void print_summary() const;

 private:
  struct Case {
    const Backend& backend;
    const Trial& trial;
    AttentionDesc layer;
    Variant variant;
  };

  void run_blocks(Backend& backend, AttentionRig& rig, const Trial& trial, const AttentionDesc& layer, bool& loaded);
  SupportRow& row_of(const Backend& backend, const AttentionDesc& layer);
  std::string name_of(const Case& one) const;
  void record(const Case& one, const Verdict& verdict);

  std::vector<Backend*> backends_;
  AttentionData data_;
  SupportRows rows_;
  std::map<std::string, std::map<std::string, Tally>> traits_;  // by tier
  std::set<std::string> failure_kinds_;
  Watchdog watchdog_;
};

}  // namespace quire::test
