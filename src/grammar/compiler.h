#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "grammar/spec.h"

namespace quire {

class Tokenizer;

// A compiled GrammarSpec. Any number of GrammarMatchers may share one, on any threads.
struct Grammar;

// Any thread may use it. Making one costs nothing: the first compile indexes the vocabulary.
class GrammarCompiler {
 public:
  static constexpr size_t kDefaultCacheBytes = size_t{512} << 20;

  // `tokenizer` must outlive the compiler. `vocab_size` is the width of the model's logits. `stop_tokens` are the
  // model's end tokens, whatever a request's `ignore_eos` says.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size, std::vector<int32_t> stop_tokens,
                  size_t cache_bytes = kDefaultCacheBytes);
  ~GrammarCompiler();

  // Works on the caller's thread, or waits for another that is compiling the same spec. Throws RequestError, with the
  // reason, for what cannot be compiled or enforced.
  std::shared_ptr<const Grammar> compile(const GrammarSpec& spec) const;

  size_t cached_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace quire
