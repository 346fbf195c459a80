#include "grammar/budget.h"

#include <malloc.h>

#include <cstddef>
#include <ctime>
#include <exception>
#include <new>
#include <utility>

#include "base/error.h"

namespace quire::grammar {
namespace {

constexpr int kAllocationsPerCheck = 256;
constexpr size_t kLargeAllocation = 4 << 20;  // is checked at once
#ifdef __SANITIZE_ADDRESS__
constexpr ptrdiff_t kMaxStackBytes = 4 << 20;  // its frames are several times as large
#else
constexpr ptrdiff_t kMaxStackBytes = 1 << 20;
#endif

struct Meter {
  double deadline = 0;
  int64_t bytes_left = 0;
  const char* stack_start = nullptr;
  int countdown = kAllocationsPerCheck;
  bool overdrawn = false;
};

thread_local Meter* meter = nullptr;

const char* stack_position() { return static_cast<const char*>(__builtin_frame_address(0)); }

void check(size_t size) {
  if (--meter->countdown > 0 && size < kLargeAllocation) return;
  meter->countdown = kAllocationsPerCheck;
  if (std::uncaught_exceptions() > 0) return;
  if (std::cmp_greater(size, meter->bytes_left) || meter->stack_start - stack_position() > kMaxStackBytes ||
      thread_seconds() > meter->deadline) {
    meter->overdrawn = true;
    throw std::bad_alloc();
  }
}

void refund(void* block) {
  if (meter != nullptr) meter->bytes_left += static_cast<int64_t>(malloc_usable_size(block));
}

}  // namespace

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

bool run_within(Budget& budget, FunctionRef<void()> work) {
  QUIRE_CHECK(meter == nullptr);
  Meter own{thread_seconds() + budget.seconds, budget.bytes, stack_position()};
  std::exception_ptr error;
  meter = &own;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  meter = nullptr;
  budget = {own.deadline - thread_seconds(), own.bytes_left};
  if (own.overdrawn) return false;  // even if the exception was swallowed, or turned into another
  if (error) std::rethrow_exception(error);
  return true;
}

void postpone_budget_check() {
  if (meter != nullptr) meter->countdown = kAllocationsPerCheck;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the names that the linker's --wrap gives to operators new and delete
extern "C" {

void* __real__Znwm(size_t size);
void __real__ZdlPv(void* block);

void* __wrap__Znwm(size_t size) {
  if (meter == nullptr) return __real__Znwm(size);
  check(size);
  void* block = __real__Znwm(size);
  meter->bytes_left -= static_cast<int64_t>(malloc_usable_size(block));
  return block;
}

void __wrap__ZdlPv(void* block) {
  refund(block);
  __real__ZdlPv(block);
}

// The real one would call the other, and the block would be refunded twice.
void __wrap__ZdlPvm(void* block, size_t) { __wrap__ZdlPv(block); }
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace quire::grammar
