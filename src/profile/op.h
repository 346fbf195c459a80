#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "backend/ops.h"
#include "step/plan.h"

// What each op must move and compute, whatever its kernel.
namespace quire::profile {

// Calls with the same name share a line of the report.
struct OpName {
  std::string_view op;
  int64_t outputs = 0;  // of a linear layer
  int64_t inputs = 0;

  auto operator<=>(const OpName&) const = default;
};

std::string format_as(const OpName& name);

struct Op {
  OpName name;
  double bytes = 0;
  double flops = 0;
  bool fp8 = false;  // its products
  // Attention adds these for each key that the step reads, and for each pair of a query and a key that it sees.
  double key_bytes = 0;
  double pair_flops = 0;
  int window = 0;
  int launches = 0;  // known only in a graph
};

struct AttentionWork {
  double keys = 0;
  double pairs = 0;
};

AttentionWork attention_work(std::span<const Work> step, int window);

Op describe(const ScatterArgs& args);
Op describe(const GatherInputsArgs& args);
Op describe(const TakeRowsArgs& args);
Op describe(const QuantizeArgs& args);
Op describe(const AddNormArgs& args);
Op describe(const LinearArgs& args);
Op describe(const SiluMulArgs& args);
Op describe(const GatedLinearArgs& args);
Op describe(const ActivateArgs& args);
Op describe(const CapLogitsArgs& args);
Op describe(const ExpertsArgs& args);
Op describe(const RopeStoreArgs& args);
Op describe(const PlanAttentionArgs& args);
Op describe(const AttendArgs& args);
Op describe(const AdjustLogitsArgs& args);
Op describe(const SampleArgs& args);
Op describe(const ScoreArgs& args);

}  // namespace quire::profile
