#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "step/executor.h"

// Runs a text through the engine, and measures how well each token was predicted.
namespace quire {

class LogitsFile;

enum class ScoringMode : uint8_t {
  prefill,  // a window is one prompt
  decode,   // a window takes one step a token, and every step has exactly `batch_size` rows
};

// Tokens that the model sees with no earlier context. Each but the first is scored, and is one position.
struct Window {
  std::span<const Token> tokens;
  int64_t first_position = 0;

  int positions() const { return static_cast<int>(tokens.size()) - 1; }
  int64_t end_position() const { return first_position + positions(); }
};

// Consecutive windows of `size` tokens. The last may be shorter, and is dropped if it has nothing to score.
std::vector<Window> cut_windows(std::span<const Token> tokens, int size);

struct ScoringOptions {
  ScoringMode mode = ScoringMode::prefill;
  int batch_size = 1;
  bool chunked_prefill = true;
  LogitsFile* save = nullptr;             // gets one row a position
  const LogitsFile* reference = nullptr;  // another run's logits for the same windows
};

// Means over all positions.
struct Score {
  double loss = 0;           // minus the log-probability of the true token, in nats
  double kl_divergence = 0;  // KL(reference || this run)
  double top_token_agreement = 0;
  double seconds = 0;  // of the whole run, as are the next two
  int64_t steps = 0;
  int64_t preemptions = 0;
};

Score score(Executor& executor, std::span<const Window> windows, const ScoringOptions& options);

}  // namespace quire
