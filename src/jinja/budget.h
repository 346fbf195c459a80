#pragma once

#include <cstddef>

namespace quire::jinja {

// What one rendering may use. The defaults are far above what any conversation needs.
struct Limits {
  size_t steps = 200'000'000;            // expressions evaluated and items visited
  size_t text_bytes = size_t{1} << 28;   // of the output, and of any one string
  size_t total_bytes = size_t{1} << 32;  // of all the values made, whether or not they are still alive
};

// While it lives, the work of this thread is counted against `limits`. It is found through the thread because every
// operation on a value has a cost, and none has other need of a context. Without one, nothing is counted.
class Budget {
 public:
  explicit Budget(const Limits& limits);
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  // Each throws Error when its limit is passed.
  static void spend_steps(size_t count);
  static void spend_bytes(size_t count);
  static void check_text(size_t bytes);

 private:
  Limits limits_;
  size_t steps_ = 0, bytes_ = 0;
  Budget* outer_;
};

}  // namespace quire::jinja
