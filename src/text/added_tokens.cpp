#include "text/added_tokens.h"

#include <algorithm>

#include "text/pattern.h"
#include "text/unicode.h"
#include "text/utf8.h"

namespace quire::text {
namespace {

uint64_t edge(size_t node, char byte) { return node << 8 | static_cast<uint8_t>(byte); }

bool touches_word(std::string_view text, size_t begin, size_t end) {
  static const Pattern word = Pattern::regex("[" + std::string(kWordCharacters) + "]");
  return word.occurs_in(last_character(text.substr(0, begin))) || word.occurs_in(first_character(text.substr(end)));
}

}  // namespace

void AddedTokenFinder::add(std::string_view spelling, const AddedToken& token) {
  if (spelling.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(spelling[0]));
  size_t node = 0;
  for (const char byte : spelling) {
    const auto [found, is_new] = edges_.try_emplace(edge(node, byte), token_at_node_.size());
    if (is_new) token_at_node_.push_back(-1);
    node = found->second;
  }
  if (token_at_node_[node] >= 0) return;
  token_at_node_[node] = static_cast<int32_t>(tokens_.size());
  tokens_.push_back(token);
}

const AddedToken* AddedTokenFinder::longest_at(std::string_view text, size_t& length) const {
  const AddedToken* longest = nullptr;
  size_t node = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto found = edges_.find(edge(node, text[at]));
    if (found == edges_.end()) break;
    node = found->second;
    if (token_at_node_[node] >= 0) {
      longest = &tokens_[token_at_node_[node]];
      length = at + 1;
    }
  }
  return longest;
}

void AddedTokenFinder::split(std::string_view text, FunctionRef<void(std::string_view)> on_text,
                             FunctionRef<void(int32_t)> on_token) const {
  size_t done = 0;
  size_t blank_until = 0;  // so that a run of white space is scanned once, however many tokens lie in it
  for (size_t at = 0, length = 0; at < text.size(); at += length) {
    length = 1;
    const AddedToken* token =
        first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(text.substr(at), length) : nullptr;
    if (token == nullptr || (token->single_word && touches_word(text, at, at + length))) continue;

    std::string_view before = done < at ? text.substr(done, at - done) : std::string_view();
    if (token->strip_left) before = trim_right(before);
    if (!before.empty()) on_text(before);
    on_token(token->id);
    done = at + length;
    if (token->strip_right) {
      done = blank_until = text.size() - trim_left(text.substr(std::max(done, blank_until))).size();
    }
  }
  if (done < text.size()) on_text(text.substr(done));
}

}  // namespace quire::text
