#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/generation.h"
#include "server/api_request.h"

namespace quire {

// One choice as the completion routes show it: a step of it in a stream, or all of it.
class ChoiceText {
 public:
  // `options` must outlive it.
  explicit ChoiceText(const ReplyOptions& options) : options_(&options) {}

  // Before a choice's first delta: the echo, and the prompt's scores.
  void add_prompt(const PromptInfo& prompt, const Delta& first);

  // `offset` is the characters of echo before the output. `with_tokens` is false where they would give reasoning away.
  void add(const Delta& delta, int64_t offset, bool with_tokens);

  // The choice's object, without its closing brace. `parsed` says that the output may be more than content.
  void write(std::string& out, int index, bool parsed) const;

  // As JSON: the list, or null.
  std::string_view prompt_logprobs() const {
    return prompt_logprobs_.empty() ? std::string_view("null") : prompt_logprobs_;
  }

  // Whether a stream would learn nothing from it.
  bool empty() const { return size() == 0 && finish_.empty(); }

  size_t size() const;

 private:
  struct Call {
    int index = 0;
    std::string id;  // empty if an earlier chunk began the call
    std::string name;
    std::string arguments;
  };

  void add_piece(const ParsedDelta& piece);
  void add_completion_scores(const TokenScores& scores, int64_t offset, bool scored);
  void add_chat_scores(const TokenScores& scores);
  void add_prompt_logprobs(std::span<const TokenScores> scores);
  void open_chat_entry(const ScoredToken& token);
  std::string token_name(const ScoredToken& token) const;
  void write_message(std::string& out, bool parsed) const;
  void write_calls(std::string& out) const;

  const ReplyOptions* options_;
  std::string content_;
  std::string reasoning_;
  std::vector<Call> calls_;
  size_t call_bytes_ = 0;
  // These lists are JSON without their brackets.
  std::string token_ids_;
  std::string entries_;  // a chat's `content` entries, or a completion's `top_logprobs` maps
  std::string tokens_;   // this and the next two are for completions only
  std::string token_logprobs_;
  std::string text_offsets_;
  std::string prompt_logprobs_;
  bool with_tokens_ = true;
  std::string_view finish_;
  StopReason stop_reason_;
};

}  // namespace quire
