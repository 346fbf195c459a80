#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/thread_pool.h"
#include "grammar/matcher.h"

namespace quire {

struct MaskJob {
  GrammarMatcher* matcher = nullptr;  // in one job of a batch at most
  std::span<uint32_t> bits;           // all ones afterwards, unless `needed`

  // Results.
  bool needed = false;
  std::string error;  // if not empty, this request must fail
};

// Fills a step's masks in parallel. One caller at a time.
class MaskFiller {
 public:
  // `threads` counts the caller. The others start with the first batch that needs them.
  explicit MaskFiller(int threads) : threads_(threads) {}

  void fill(std::span<MaskJob> jobs);

 private:
  int threads_;
  std::unique_ptr<ThreadPool> pool_;
};

}  // namespace quire
