#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "kv/grouped_cache.h"
#include "scheduler/repetition.h"
#include "step/plan.h"

namespace quire {

// A request inside the scheduler. Lengths count tokens from the start of the prompt, and
// `planned` < `promised` <= `limit`. What every step reads comes first.
struct Sequence {
  enum class Stage : uint8_t {
    waiting,    // has no row and no blocks
    running,    // can be planned
    preempted,  // keeps its row and blocks until no step names it, then waits again
    ending,     // likewise, then goes
  };

  // To be admitted, as of its last look at the prefix cache. It does not look again until there is this much.
  struct Needs {
    int blocks = 1;
    int tokens = 1;
  };

  // Priority, then arrival. The lowest is admitted first and preempted last.
  using Rank = std::pair<int, int64_t>;

  Stage stage = Stage::waiting;
  bool open = true;          // has had no last event, and was not cancelled
  bool failed = false;       // its blocks may hold NaN
  bool constrained = false;  // its draws need a grammar's mask
  Row row = 0;
  int steps = 0;          // in flight that name it
  int planned = 0;        // tokens that have keys and values once those steps have run
  int length = 0;         // the prompt and the output that was handed over
  int promised = 0;       // `length` once those steps have run
  int limit = 0;          // the length that ends it
  int slots = 0;          // tokens that `blocks` has room for, or has passed, in every group
  int published = 0;      // tokens in the blocks that it found in the prefix index or gave to it
  int next_logits = 0;    // the first position whose logits are wanted and not yet planned
  int cached_tokens = 0;  // that the prefix cache served at its first admission
  int prompt_length = 0;
  RequestId id = 0;
  uint64_t stop_filter = 0;  // bit t % 64 for each stop token t, so that most tokens need no search
  std::unique_ptr<RepetitionWatch> repetition;
  std::vector<Token> tokens;  // all that the host knows: more than `length` while forced ones remain
  std::vector<float> logits;  // rows that wait for the next event

  std::vector<Token> stop_tokens;  // sorted
  std::vector<Logprobs> scores;    // of the prompt so far, until the first event
  BlockTable blocks;
  BlockKey root{};             // the parent of its first block
  std::vector<BlockKey> keys;  // of the first full blocks of `tokens`, made when first needed
  SamplingParams sampling;
  Needs needs;
  bool reads_cache = false;
  bool resumed = false;
  Rank rank;
  std::chrono::steady_clock::time_point scheduled;  // of its first admission
};

}  // namespace quire
