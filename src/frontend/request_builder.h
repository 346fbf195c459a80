#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "frontend/chat.h"
#include "frontend/frontend.h"
#include "frontend/generation.h"
#include "frontend/output.h"
#include "grammar/compiler.h"
#include "grammar/matcher.h"

namespace quire {

// What the choices need before they can run. Compiling it may take long.
struct PendingGrammar {
  GrammarSpec spec;
  std::vector<MatcherOptions> options;  // for each prompt
  // The request's own, where `spec` includes or replaces it. It is compiled too, so that a bad one is always refused.
  std::optional<GrammarSpec> replaced;
};

struct BuiltRequests {
  std::vector<PromptInfo> prompts;
  std::vector<Request> choices;  // n for each prompt in turn; the ids are not set
  std::shared_ptr<const OutputRules> rules;
  std::optional<PendingGrammar> grammar;
};

// Renders, tokenizes and applies the model's defaults: the one path from any prompt to the engine's requests. Any
// number of threads may build at once. Every method throws RequestError.
class RequestBuilder {
 public:
  static constexpr int kMaxPrompts = 1024;
  static constexpr int kMaxChoices = 16384;

  RequestBuilder(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const Capacity& capacity,
                 const FrontendConfig& config);

  // `drawn_seed` serves a request that has none.
  BuiltRequests build(const GenerationRequest& request, uint64_t drawn_seed) const;

  // Gives each choice a matcher of its own for the pending grammar, if there is one.
  void compile_grammar(BuiltRequests& built) const;

  // The text is empty for token ids.
  PromptInfo encode(const Prompt& prompt, std::optional<bool> add_special_tokens) const;

 private:
  Request common_part(const GenerationRequest& request) const;
  std::vector<Token> stop_tokens(const OutputOptions& options) const;
  void truncate(PromptInfo& prompt, const Truncation& truncation) const;
  std::optional<GrammarSpec> own_grammar(const GenerationRequest& request) const;
  std::vector<Token> marker_tokens(std::string_view marker) const;
  ThinkingBudget budget(int tokens, const std::optional<OutputFormat>& reasoning) const;

  const Tokenizer& tokenizer_;
  Capacity capacity_;
  FrontendConfig config_;
  Chat chat_;
  std::vector<Token> eos_tokens_;
  GrammarCompiler compiler_;
};

}  // namespace quire
