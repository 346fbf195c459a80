#include "jinja/budget.h"

#include "base/error.h"

namespace quire::jinja {
namespace {

thread_local Budget* current = nullptr;

}  // namespace

Budget::Budget(const Limits& limits) : limits_(limits), outer_(std::exchange(current, this)) {}

Budget::~Budget() { current = outer_; }

void Budget::spend_steps(size_t count) {
  if (!current) return;
  current->steps_ += count;
  if (current->steps_ > current->limits_.steps) {
    fail("rendering takes more than {} steps", current->limits_.steps);
  }
}

void Budget::spend_bytes(size_t count) {
  if (!current) return;
  current->bytes_ += count;
  if (current->bytes_ > current->limits_.total_bytes) {
    fail("rendering makes more than {} bytes of values", current->limits_.total_bytes);
  }
}

void Budget::check_text(size_t bytes) {
  if (current && bytes > current->limits_.text_bytes) {
    fail("rendering makes a text of more than {} bytes", current->limits_.text_bytes);
  }
}

}  // namespace quire::jinja
