#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/function_ref.h"

namespace quire::text {

// A token that is cut out of the text before BPE sees it.
struct AddedToken {
  std::string content;
  int32_t id = -1;
  bool special = false;      // left out by skip_special_tokens
  bool normalized = false;   // looked for after the normalizer has run, and not before
  bool single_word = false;  // not recognized next to a letter or a digit
  bool strip_left = false;   // takes the white space before it along
  bool strip_right = false;

  bool operator==(const AddedToken&) const = default;
};

// Finds added tokens: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  // `spelling` is what to look for.
  void add(std::string_view spelling, const AddedToken& token);

  // Gives the tokens in a text and the non-empty stretches between them, in order.
  void split(std::string_view text, FunctionRef<void(std::string_view)> on_text,
             FunctionRef<void(int32_t)> on_token) const;

 private:
  // The token that starts the text, or null.
  const AddedToken* longest_at(std::string_view text, size_t& length) const;

  std::vector<AddedToken> tokens_;
  std::bitset<256> first_bytes_;
  std::unordered_map<uint64_t, size_t> edges_;  // of a trie: node << 8 | byte gives the next node
  std::vector<int32_t> token_at_node_{-1};      // an index into `tokens_`, or -1
};

}  // namespace quire::text
