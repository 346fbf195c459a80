#pragma once

#include <cstdint>
#include <vector>

#include "frontend/frontend.h"
#include "frontend/generation.h"

namespace quire {

struct BuiltRequests {
  std::vector<std::vector<Token>> prompts;
  std::vector<Request> choices;  // n for each prompt in turn; the ids are not set
};

// Renders, tokenizes and applies the model's defaults: the one path from any prompt to the engine's requests. Any
// number of threads may build at once.
class RequestBuilder {
 public:
  static constexpr int kMaxPrompts = 1024;
  static constexpr int kMaxChoices = 16384;

  RequestBuilder(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const Capacity& capacity,
                 const FrontendConfig& config);

  // `drawn_seed` serves a request that has none. Throws RequestError.
  BuiltRequests build(const GenerationRequest& request, uint64_t drawn_seed) const;

 private:
  std::vector<Token> encode(const Prompt& prompt, std::optional<bool> add_special_tokens) const;
  SamplingParams sampling(const GenerationRequest& request) const;
  std::vector<Token> stop_tokens(const OutputOptions& options) const;

  const Tokenizer& tokenizer_;
  const ChatTemplate& chat_template_;
  Capacity capacity_;
  SamplingDefaults defaults_;
  std::vector<Token> eos_tokens_;
};

}  // namespace quire
