#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "app/model_options.h"
#include "engine/engine.h"
#include "runner/runner.h"

namespace quire {

inline constexpr int kModelLen = 1152;

struct Variant {
  const char* name;
  Device device;
  DType dtype;
  std::optional<DType> cache;
  double max_kl;  // mean, between two schedules
};

inline constexpr Variant kCpu{"cpu_float32", Device::cpu, DType::f32, {}, 1e-8};
inline constexpr Variant kCpuFp8{"cpu_fp8_cache", Device::cpu, DType::bf16, DType::e4m3, 0.002};
inline constexpr Variant kCuda{"cuda_bfloat16", Device::cuda, DType::bf16, {}, 0.002};
inline constexpr Variant kCudaFp8{"cuda_fp8_cache", Device::cuda, DType::bf16, DType::e4m3, 0.002};

inline std::ostream& operator<<(std::ostream& out, const Variant& variant) { return out << variant.name; }

const std::filesystem::path& tiny_folder();
std::vector<Token> random_tokens(int count, int seed);
double log_sum_exp(std::span<const float> logits);
double total_kl(std::span<const float> expected, std::span<const float> actual, size_t vocab);  // summed over the rows

struct Outcome {
  std::vector<std::vector<Token>> tokens;       // by request
  std::vector<std::vector<float>> logits;       // by request: its rows, end to end
  std::vector<std::vector<Logprobs>> logprobs;  // by request, as is the next
  std::vector<std::vector<Logprobs>> prompt_logprobs;
  std::vector<size_t> batches;  // the tokens that each step gave, if any
  EngineStats stats;
};

// Runs the requests, whose ids count from 0, on a new engine: all at once, or one every `gap` steps.
Outcome run(Executor& executor, const ModelOptions& options, const std::vector<Request>& requests, size_t gap = 0);

class OnDevice : public testing::TestWithParam<Variant> {
 protected:
  void SetUp() override;

  // With two steps in flight if `async_scheduling`, even on the CPU.
  static std::unique_ptr<Runner> load(const ModelOptions& options, const std::filesystem::path& folder = tiny_folder());

  // One request at a time, whole prompts, no prefix cache, no graphs and no overlap.
  static ModelOptions plain() {
    return {.device = GetParam().device,
            .dtype = GetParam().dtype,
            .kv_cache_dtype = GetParam().cache,
            .max_model_len = kModelLen,
            .num_gpu_blocks_override = 256,
            .max_num_seqs = 1,
            .max_num_batched_tokens = kModelLen,
            .enable_prefix_caching = false,
            .enable_chunked_prefill = false,
            .async_scheduling = false,
            .enforce_eager = true};
  }

  static double report(std::string_view what, double kl) {
    fmt::print("{}, {}: mean KL {:.2e}\n", GetParam().name, what, kl);
    return kl;
  }
};

}  // namespace quire
