#pragma once

#include <cstdint>

#include "base/function_ref.h"

namespace quire::grammar {

// Seconds for which this thread has run.
double thread_seconds();

struct Budget {
  double seconds = 0;  // of this thread's CPU time
  int64_t bytes = 0;   // that may be allocated and not freed
};

// Runs `work`, and takes what it used from `budget`. Abandons it, and returns false, if it overdraws that or goes too
// deep into the stack. Whatever it was changing must then be thrown away. Calls do not nest.
//
// xgrammar has no way to be interrupted, and a short grammar can cost it without limit. So the linker routes operator
// new through this module, which throws when the budget is spent.
[[nodiscard]] bool run_within(Budget& budget, FunctionRef<void()> work);

// Keeps the next few allocations from throwing.
void postpone_budget_check();

}  // namespace quire::grammar
