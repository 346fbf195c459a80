#pragma once

#include <string>

#include "app/bench/dataset.h"
#include "app/serve.h"

// The benchmarks that load the model themselves. Both sample at temperature 1, and ignore the end token.
namespace quire::bench {

struct OfflineOptions {
  ServeOptions serve{.generation_config = "vllm"};
  int choices = 1;  // for each prompt
  std::string output_json;
};

struct LatencyOptions : OfflineOptions {
  int input_len = 32;
  int output_len = 128;
  int batch_size = 8;
  int warmups = 10;
  int iterations = 30;
};

struct ThroughputOptions : OfflineOptions {
  DatasetOptions dataset;  // but for its seed, which is the model's
  int warmups = 0;
};

void run(const LatencyOptions& options);
void run(const ThroughputOptions& options);

}  // namespace quire::bench
