#pragma once

#include <functional>
#include <span>

#include "grammar/matcher.h"

// Add ../support/fake_matcher.cpp to a test's SOURCES, and its GrammarMatcher is linked in place of the real one.
namespace quire {

// Allows one token in three, chosen by the output so far, so that a stale mask shows. Counts are of output tokens.
struct Grammar {
  int free = 0;         // before the first mask
  int length = -1;      // that completes it
  int throws_at = -1;   // `fill` throws after so many
  int rejects_at = -1;  // `accept` refuses after so many
  std::function<void()> on_fill;

  bool allows(std::span<const int32_t> output, int32_t token) const {
    return std::ssize(output) < free || (token + std::ssize(output) + (output.empty() ? 0 : output.back())) % 3 == 0;
  }
};

}  // namespace quire
