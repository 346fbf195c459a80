#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace quire {

struct Grammar;

// Token t is bit t % 32 of word t / 32, and a set bit allows it.
constexpr size_t mask_words(int vocab_size) { return (static_cast<size_t>(vocab_size) + 31) / 32; }

struct MatcherOptions {
  // The request's own, beside the model's. Like those, they are allowed once the grammar is complete, and finish it.
  std::vector<int32_t> stop_tokens;

  // If not empty, the output is free until it has held this sequence, such as "</think>". The grammar starts there.
  std::vector<int32_t> start_after;

  // If not empty, the free part is optional: the output either begins with this sequence, such as "<think>", and is
  // then free until `start_after`, or follows the grammar from its first token.
  std::vector<int32_t> optional_opener;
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
  // writes nothing, where the output is free. A mask always allows a token, though perhaps only stop tokens, so it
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
