#pragma once

#include <algorithm>
#include <cstdint>

#include "base/math.h"
#include "base/thread_pool.h"
#include "cpu/host_memory.h"
#include "cpu/kernels.h"

namespace quire::cpu {

// The threads, their memory and the kernels that they run.
struct Workers {
  Workers(const Kernels& chosen, int threads)
      : kernels(chosen), pool(threads), memory(reserve(threads * int64_t{sizeof(Scratch)})) {}

  Scratch& scratch(int worker) const { return memory.as<Scratch>()[worker]; }

  // Shares out rows of `width` elements, in runs that are long enough to be worth another thread.
  void for_rows(int64_t rows, int64_t width, FunctionRef<void(int64_t row)> task) {
    const int64_t run = ceil_div(int64_t{1} << 15, std::max<int64_t>(width, 1));
    pool.for_each(ceil_div(rows, run), [&](int64_t index, int /*worker*/) {
      for (int64_t row = index * run; row < std::min(rows, (index + 1) * run); ++row) task(row);
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  Buffer memory;
};

}  // namespace quire::cpu
