#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace quire::text {
namespace {

// At most two thirds full, and never quite.
size_t slot_count(size_t entries) { return std::bit_ceil(entries + entries / 2 + 2); }

constexpr size_t kLongestInKey = 7;

// A short token is its own key, so finding it reads nothing but its slot. The key of a longer one is a hash.
uint64_t key_of(std::string_view token) {
  if (token.size() > kLongestInKey) return std::hash<std::string_view>{}(token) | uint64_t{1} << 63;
  uint64_t key = 1;
  for (const char byte : token) key = key << 8 | static_cast<uint8_t>(byte);
  return key;
}

uint64_t key_of(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 24 ^ static_cast<uint64_t>(right);
}

// Where the search for a key starts.
template <class Slot>
size_t home(const std::vector<Slot>& slots, uint64_t key) {
  return key * 0x9E3779B97F4A7C15 >> std::countl_zero(slots.size() - 1);
}

}  // namespace

Bpe::Bpe(BpeSpec spec)
    : tokens_(std::move(spec.tokens)),
      ids_(std::move(spec.ids)),
      token_slots_(slot_count(ids_.size())),
      merge_slots_(slot_count(spec.merges.size() / 2)),
      fuse_unknown_(spec.fuse_unknown),
      ignore_merges_(spec.ignore_merges),
      merges_to_itself_(ids_.size()) {
  for (int32_t index = 0; index < token_count(); ++index) {
    const uint64_t key = key_of(tokens_[index]);
    token_slots_[token_slot(tokens_[index], key)] = {key, index, ids_[index]};
  }
  add_merges(spec.merges);
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = spec.byte_fallback ? find(fmt::format("<0x{:02X}>", byte)) : kNoToken;
  }
  // Byte-level tokenizers often name an unknown token that they neither have nor need.
  if (spec.unknown_token) unknown_ = find(*spec.unknown_token);
}

// Nearly every lookup misses the processor's cache, so each slot is prefetched some merges before it is needed.
void Bpe::add_merges(const StringList& merges) {
  constexpr size_t kAhead = 8;
  const auto tokens_of = [&](size_t rank) {
    const std::string_view left = merges[2 * rank], right = merges[2 * rank + 1];
    return std::array{left, right, std::string_view(left.data(), left.size() + right.size())};  // they lie side by side
  };
  const auto id_of = [&](std::string_view token) {
    const int32_t id = find(token);
    if (id == kNoToken) fail("a merge needs the token {:?}, which is not in the vocabulary", token);
    return id;
  };

  const size_t count = merges.size() / 2;
  std::vector<MergeSlot> by_rank(count);
  for (size_t rank = 0; rank < count; ++rank) {
    for (const std::string_view token : tokens_of(std::min(rank + kAhead, count - 1))) {
      __builtin_prefetch(&token_slots_[home(token_slots_, key_of(token))]);
    }
    const auto [left, right, joined] = tokens_of(rank);
    by_rank[rank] = {id_of(left), id_of(right), static_cast<uint32_t>(rank), id_of(joined)};
  }
  for (const MergeSlot& merge : by_rank) {
    const MergeSlot& later = by_rank[std::min(merge.rank + kAhead, count - 1)];
    __builtin_prefetch(&merge_slots_[home(merge_slots_, key_of(later.left, later.right))]);
    merge_slots_[merge_slot(merge.left, merge.right)] = merge;
  }
}

size_t Bpe::token_slot(std::string_view token, uint64_t key) const {
  for (size_t at = home(token_slots_, key);; at = (at + 1) & (token_slots_.size() - 1)) {
    const TokenSlot& slot = token_slots_[at];
    if (slot.index < 0) return at;
    if (slot.key == key && (token.size() <= kLongestInKey || tokens_[slot.index] == token)) return at;
  }
}

size_t Bpe::merge_slot(int32_t left, int32_t right) const {
  for (size_t at = home(merge_slots_, key_of(left, right));; at = (at + 1) & (merge_slots_.size() - 1)) {
    const MergeSlot& slot = merge_slots_[at];
    if (slot.result == kNoToken || (slot.left == left && slot.right == right)) return at;
  }
}

const Bpe::TokenSlot& Bpe::look_up(std::string_view token) const {
  return token_slots_[token_slot(token, key_of(token))];
}

int32_t Bpe::find(std::string_view token) const { return look_up(token).id; }

std::vector<std::string_view> Bpe::spellings() const {
  std::vector<std::string_view> by_id(ids_.empty() ? 0 : std::ranges::max(ids_) + 1);
  for (size_t index = 0; index < ids_.size(); ++index) by_id[ids_[index]] = tokens_[index];
  return by_id;
}

void Bpe::encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  const TokenSlot& whole = look_up(word);
  if (whole.index >= 0 && (ignore_merges_ || merges_to_itself_[whole.index].load(std::memory_order_relaxed))) {
    ids.push_back(whole.id);
    return;
  }
  split_into_characters(word, scratch);
  const auto& symbols = scratch.symbols;
  if (symbols.empty()) return;
  merge(scratch);
  for (int32_t at = 0; at >= 0; at = symbols[at].next) ids.push_back(symbols[at].id);
  if (symbols[0].next < 0 && symbols[0].id == whole.id) {
    merges_to_itself_[whole.index].store(true, std::memory_order_relaxed);
  }
}

void Bpe::split_into_characters(std::string_view word, Scratch& scratch) const {
  if (word.size() > INT32_MAX) throw RequestError("The text is too long to tokenize.");
  auto& symbols = scratch.symbols;
  symbols.clear();
  const auto add = [&](int32_t id) {
    const auto index = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, index - 1, index + 1});
  };
  const auto byte_token = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
  // As in `tokenizers`, an unknown token waits for the next character of the vocabulary, and byte tokens overtake it.
  bool unknown_waits = false;
  while (!word.empty()) {
    const std::string_view character = first_character(word);
    word.remove_prefix(character.size());
    if (const int32_t id = find(character); id != kNoToken) {
      if (std::exchange(unknown_waits, false)) add(unknown_);
      add(id);
    } else if (std::ranges::all_of(character, [&](char byte) { return byte_token(byte) != kNoToken; })) {
      for (const char byte : character) add(byte_token(byte));
    } else if (unknown_ != kNoToken) {
      if (unknown_waits && !fuse_unknown_) add(unknown_);
      unknown_waits = true;
    }
  }
  if (unknown_waits) add(unknown_);
  if (!symbols.empty()) symbols.back().next = -1;
}

void Bpe::merge(Scratch& scratch) const {
  auto& symbols = scratch.symbols;
  auto& queue = scratch.queue;
  const auto merge_at = [&](int32_t at) -> const MergeSlot* {
    if (at < 0 || symbols[at].next < 0) return nullptr;
    const MergeSlot& slot = merge_slots_[merge_slot(symbols[at].id, symbols[symbols[at].next].id)];
    return slot.result == kNoToken ? nullptr : &slot;
  };
  const auto enqueue = [&](int32_t at) {
    if (const MergeSlot* slot = merge_at(at)) {
      queue.push_back(uint64_t{slot->rank} << 32 | static_cast<uint32_t>(at));
      std::ranges::push_heap(queue, std::greater{});
    }
  };

  queue.clear();
  for (int32_t at = 0; at >= 0; at = symbols[at].next) enqueue(at);
  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater{});
    const uint64_t entry = queue.back();
    queue.pop_back();
    const auto at = static_cast<int32_t>(entry & UINT32_MAX);
    const MergeSlot* slot = merge_at(at);
    if (slot == nullptr || slot->rank != entry >> 32) continue;  // one of the two has changed since

    auto& left = symbols[at];
    left.id = slot->result;
    left.next = std::exchange(symbols[left.next].next, -1);
    if (left.next >= 0) symbols[left.next].previous = at;
    enqueue(left.previous);
    enqueue(at);
  }
}

}  // namespace quire::text
