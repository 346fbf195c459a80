#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "app/bench/load.h"

namespace quire::bench {

// One request. Times are in seconds.
struct Exchange {
  double queued = 0;           // for a place under --max-concurrency
  double sent = 0;             // on the clock of `now`
  std::vector<double> chunks;  // when each with output came, after `sent`
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  std::string text;
  std::string error;  // empty if it succeeded
};

// In vLLM's layout and with its keys.
struct Report {
  std::string text;
  std::string json;
};

Report make_report(const LoadOptions& options, std::span<const Exchange> exchanges, double seconds,
                   const std::string& date);

}  // namespace quire::bench
