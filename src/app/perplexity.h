#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "app/model_options.h"
#include "app/model_source.h"
#include "app/scoring.h"

namespace quire {

// One way to run the model over the text.
struct PerplexityRun {
  ModelSource source;
  ModelOptions model;
  ScoringMode mode = ScoringMode::prefill;
  int batch_size = 1;
  std::filesystem::path save_logits;
};

struct PerplexityOptions {
  std::filesystem::path file;
  int window = 1024;
  std::optional<int64_t> max_tokens;
  bool json = false;
  PerplexityRun first;
  std::optional<PerplexityRun> second;
};

// Scores the file, and prints the report on standard output.
void perplexity(const PerplexityOptions& options);

}  // namespace quire
