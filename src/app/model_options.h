#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backend/ops.h"
#include "base/dtype.h"

namespace quire {

enum class Device : uint8_t { automatic, cuda, cpu };

// How to run a model, whichever command asks. An empty value is chosen at load, from the checkpoint and the device.
struct ModelOptions {
  Device device = Device::automatic;
  std::optional<DType> dtype;
  std::string quantization;  // "fp8" quantizes a 16-bit checkpoint; any value must agree with a quantized one
  std::optional<DType> kv_cache_dtype;
  std::optional<int> max_model_len;  // kLongestThatFits, or a length
  bool allow_long_max_model_len = false;
  std::optional<double> gpu_memory_utilization;
  std::optional<int64_t> kv_cache_memory_bytes;
  std::optional<int> num_gpu_blocks_override;
  std::optional<int> block_size;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  bool for_throughput = false;  // doubles the defaults of those two
  int max_logprobs = 20;        // -1 is the whole vocabulary
  LogprobsMode logprobs_mode = LogprobsMode::raw_logprobs;
  bool enable_prefix_caching = true;
  bool enable_chunked_prefill = true;
  bool async_scheduling = true;
  bool enforce_eager = false;

  static constexpr int kLongestThatFits = -1;
  static constexpr int kDefaultBlockSize = 64;
};

}  // namespace quire
