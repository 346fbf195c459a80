#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/string_list.h"

namespace quire::text {

inline constexpr int32_t kNoToken = -1;

struct BpeSpec {
  StringList tokens;
  std::vector<int32_t> ids;  // one for each of `tokens`
  StringList merges;         // left, right, left, right..., the most urgent first
  std::optional<std::string> unknown_token;
  bool fuse_unknown = false;
  bool byte_fallback = false;
  bool ignore_merges = false;  // a word that is in the vocabulary is one token, whatever the merges would make
};

// Byte-pair encoding of single words. Any thread may use it.
class Bpe {
 public:
  explicit Bpe(BpeSpec spec);

  // Memory that one caller reuses from word to word.
  class Scratch {
    friend class Bpe;
    struct Symbol {
      int32_t id, previous, next;  // the neighbours are indices, or -1
    };
    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;  // a heap of rank << 32 | index of the left symbol
  };

  // Appends to `ids`, in time O(n log n).
  void encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

  // The token's id, or kNoToken.
  int32_t find(std::string_view token) const;

  // By id; empty where there is none.
  std::vector<std::string_view> spellings() const;

  int32_t token_count() const { return static_cast<int32_t>(ids_.size()); }

 private:
  struct TokenSlot {
    uint64_t key = 0;
    int32_t index = -1;  // into `tokens_`
    int32_t id = kNoToken;
  };
  struct MergeSlot {
    int32_t left = kNoToken, right = kNoToken;
    uint32_t rank = 0;
    int32_t result = kNoToken;
  };

  size_t token_slot(std::string_view token, uint64_t key) const;
  size_t merge_slot(int32_t left, int32_t right) const;
  const TokenSlot& look_up(std::string_view token) const;
  void add_merges(const StringList& merges);
  void split_into_characters(std::string_view word, Scratch& scratch) const;
  void merge(Scratch& scratch) const;

  StringList tokens_;
  std::vector<int32_t> ids_;
  std::vector<TokenSlot> token_slots_;  // both tables have a power of two of slots, probed in order
  std::vector<MergeSlot> merge_slots_;
  std::array<int32_t, 256> byte_tokens_;  // kNoToken without byte fallback
  int32_t unknown_ = kNoToken;
  bool fuse_unknown_;
  bool ignore_merges_;

  // By index: merging this token's spelling was seen to give this token, so it need not be done again.
  mutable std::vector<std::atomic<bool>> merges_to_itself_;
};

}  // namespace quire::text
