#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/function_ref.h"

namespace quire {

// One kernel, copy or fill, as the device ran it.
struct Span {
  int64_t id = 0;     // of the call that launched it; all of a graph's replay share one
  int64_t start = 0;  // nanoseconds
  int64_t end = 0;
  std::string_view name;  // lives as long as the tracer
};

// The most that a device does in a second.
struct Rates {
  double bytes = 0;
  double flops = 0;  // in 16-bit products
  double fp8_flops = 0;
  std::string_view source;  // for the report
};

// Tells when a device ran what.
class Tracer {
 public:
  virtual ~Tracer() = default;

  virtual Rates rates() const = 0;

  // Calls `enqueue`, and traces at least what that launches.
  virtual void run(FunctionRef<void()> enqueue) = 0;

  // No span launched so far has a larger id, and every later one has.
  virtual int64_t last_id() const = 0;

  // The spans not yet taken, roughly in order. Only with `all` does it wait for the device, and hold none back. It may
  // be called while another thread is in `run`.
  virtual std::vector<Span> take(bool all) = 0;
};

}  // namespace quire
