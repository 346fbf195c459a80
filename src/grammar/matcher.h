#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace quire {

struct Grammar;

// Token t is bit t % 32 of word t / 32, and a set bit allows it.
constexpr size_t mask_words(int vocab_size) { return (static_cast<size_t>(vocab_size) + 31) / 32; }

// The CPU time that one request's matchers may take. Every request in a step waits for the slowest mask, so a grammar
// is given up if it needs more than `most` at once, or more than `per_mask` on average.
struct MaskAllowance {
  explicit MaskAllowance(size_t choices = 1, double most = 0.5)
      : most(most), per_mask(0.005 + 0.095 / static_cast<double>(choices)), left(most) {}

  const double most, per_mask;  // seconds
  std::atomic<double> left;
  std::atomic<bool> overdrawn = false;
};

struct MatcherOptions {
  // The request's own, beside the model's. Like those, they are allowed once the grammar is complete, and finish it.
  std::vector<int32_t> stop_tokens;

  // If not empty, the output is free until it has held this text, such as "</think>", in whatever tokens. The grammar
  // starts there, which may be inside a token.
  std::string start_after;

  // If not empty, the free part is optional: the output either begins with this text, such as "<think>", and is then
  // free until `start_after`, or follows the grammar from its first token.
  std::string optional_opener;

  // Special tokens other than those two add nothing to the text in which they are looked for.
  bool skip_special_tokens = true;

  // Shared by a request's choices. If null, the matcher has one to itself.
  std::shared_ptr<MaskAllowance> allowance;
};

// Follows one sequence's output through a grammar, so each of a request's `n` choices needs its own. One thread at a
// time may use it.
class GrammarMatcher {
 public:
  explicit GrammarMatcher(std::shared_ptr<const Grammar> grammar, MatcherOptions options = {});
  ~GrammarMatcher();

  // Takes the next output token. False, with nothing changed, if the mask did not allow it.
  [[nodiscard]] bool accept(int32_t token);

  // Writes the mask for the next token into `bits`, which holds at least mask_words(vocab_size). Returns false, and
  // writes nothing, where any token will do. A mask always allows a token, though perhaps only stop tokens, so it
  // should outrank `min_tokens`. Throws Error, which should fail this request alone, if the grammar cannot go on.
  [[nodiscard]] bool fill(std::span<uint32_t> bits);

  // The grammar was complete and a stop token followed. The request ends here, even with `ignore_eos`. Later masks
  // allow only stop tokens.
  bool finished() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace quire
