#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "frontend/observer.h"

namespace quire {

struct Histogram {
  explicit Histogram(std::vector<double> upper_bounds);

  void add(double value);

  std::vector<double> bounds;
  std::vector<int64_t> counts;  // not cumulative; the last is for what exceeds every bound
  double sum = 0;
};

// Counts what the frontend reports, and writes Prometheus's text format under vLLM's names.
class Metrics final : public Observer {
 public:
  static constexpr std::string_view kContentType = "text/plain; version=0.0.4; charset=utf-8";

  Metrics(std::string model_name, int model_len);

  void on_tokens(const ChoiceRecord& choice, int tokens,
                 std::optional<std::chrono::steady_clock::duration> gap) override;
  void on_choice_end(const ChoiceRecord& choice, ChoiceRecord::End end) override;
  void on_prompt_end(int n, int most_output_tokens) override;

  // From any thread.
  std::string page(const Engine& engine) const;

 private:
  struct Counts {
    explicit Counts(int model_len);

    int64_t prompt_tokens = 0;
    int64_t cached_tokens = 0;
    int64_t generation_tokens = 0;
    std::array<int64_t, 5> ends{};  // by ChoiceRecord::End
    Histogram first_token, inter_token, per_output_token;
    Histogram end_to_end, queue, prefill, decode, inference;
    Histogram prompt, generation, most_generation, max_tokens, n;
  };

  const std::string model_name_;
  mutable std::mutex mutex_;
  Counts counts_;
};

}  // namespace quire
