#include "text/detokenizer.h"

#include <algorithm>
#include <utility>

#include "text/decoder.h"
#include "text/utf8.h"

namespace quire {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, std::span<const int32_t> prompt, bool skip_special_tokens)
    : tokenizer_(&tokenizer),
      decoder_(&tokenizer.decoder()),
      skip_special_tokens_(skip_special_tokens),
      spaces_to_strip_(decoder_->spaces_to_strip()) {
  // The state depends only on the last few bytes: enough to hold a character, and to use up the spaces to strip.
  size_t start = prompt.size();
  for (size_t bytes = 0; start > 0 && bytes < 4 + spaces_to_strip_; --start) {
    if (!skips(prompt[start - 1])) bytes += decoder_->bytes(prompt[start - 1]).size();
  }
  for (const int32_t id : prompt.subspan(start)) add(id);
  held_from_prompt_ = held_.size();
}

bool Detokenizer::skips(int32_t id) const {
  return !decoder_->has(id) || (skip_special_tokens_ && tokenizer_->is_special(id));
}

std::string Detokenizer::add(int32_t id) {
  std::string out;
  if (skips(id)) return out;
  if (std::exchange(at_first_token_, false)) {
    for (const char byte : decoder_->bytes_as_first_token(id)) put(byte, out);
  } else {
    for (const char byte : decoder_->bytes(id)) put(byte, out);
  }
  return out;
}

std::string Detokenizer::flush() {
  std::string out;
  replace_held(out);
  return out;
}

void Detokenizer::put(char byte, std::string& out) {
  if (spaces_to_strip_ > 0 && byte == ' ') {
    --spaces_to_strip_;
    return;
  }
  spaces_to_strip_ = 0;
  if (!held_.empty() && !text::continues(held_, byte)) replace_held(out);
  held_ += byte;
  const size_t length = text::character_length(held_[0]);
  if (length == 0) {
    replace_held(out);
  } else if (length == held_.size()) {
    out += held_;
    held_.clear();
    held_from_prompt_ = 0;
  }
}

void Detokenizer::replace_held(std::string& out) {
  const size_t own = held_.size() - held_from_prompt_;
  const size_t marks = decoder_->replaces_each_byte() ? own : std::min<size_t>(own, 1);
  for (size_t i = 0; i < marks; ++i) out += text::kReplacementCharacter;
  held_.clear();
  held_from_prompt_ = 0;
}

}  // namespace quire
