#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace quire {

// One choice that the engine took, from arrival to its end.
struct ChoiceRecord {
  using Time = std::chrono::steady_clock::time_point;
  enum class End : uint8_t { stop, length, abort, error, repetition };

  Time arrival;    // of its request at the frontend
  Time queued;     // handed to the engine
  Time scheduled;  // this and the next two are set only once `output_tokens` is above 0
  Time first_token;
  Time last_token;
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int output_tokens = 0;
  int max_tokens = 0;
};

// Hears of every generation, for metrics. Called on the frontend's output thread: it must not wait or throw.
class Observer {
 public:
  virtual ~Observer() = default;

  // A step gave `choice` `tokens` more, which it already counts. `gap` is the time since its last step, if it had one.
  virtual void on_tokens(const ChoiceRecord& choice, int tokens,
                         std::optional<std::chrono::steady_clock::duration> gap) = 0;

  virtual void on_choice_end(const ChoiceRecord& choice, ChoiceRecord::End end) = 0;

  // After the last `on_choice_end` of one prompt's `n` choices.
  virtual void on_prompt_end(int n, int most_output_tokens) = 0;
};

}  // namespace quire
