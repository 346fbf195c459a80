#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "text/tokenizer.h"

namespace quire {

// Turns one sequence's tokens into text as they come, with constant work for each. Every piece is valid UTF-8.
class Detokenizer {
 public:
  // The prompt gives no text, only context: whether a leading space is real, and a character that it leaves unfinished.
  // Neither it nor a copy is kept. The tokenizer must outlive this object.
  Detokenizer(const Tokenizer& tokenizer, std::span<const int32_t> prompt, bool skip_special_tokens);

  // The text that this token completes. The bytes of an unfinished character are held; invalid ones become U+FFFD.
  std::string add(int32_t id);

  // Call after the last token: U+FFFD for what is still held, or nothing.
  std::string flush();

 private:
  bool skips(int32_t id) const;
  void put(char byte, std::string& out);
  void replace_held(std::string& out);

  const Tokenizer* tokenizer_;
  const text::Decoder* decoder_;
  bool skip_special_tokens_;
  bool at_first_token_ = true;
  size_t spaces_to_strip_;
  std::string held_;             // the start of a character: at most three bytes
  size_t held_from_prompt_ = 0;  // how many of them are the prompt's
};

}  // namespace quire
