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
size_t slot_count(size_t entries) { return std::bit_ceil(entries + entries / 2 + 1); }

uint64_t hash_of(std::string_view token) { return std::hash<std::string_view>{}(token); }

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
    const uint64_t hash = hash_of(tokens_[index]);
    token_slots_[token_slot(tokens_[index], hash)] = {static_cast<uint32_t>(hash >> 32), index};
  }
  add_merges(spec.merges);
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = spec.byte_fallback ? find(fmt::format("<0x{:02X}>", byte)) : kNoToken;
  }
  // Byte-level tokenizers often name an unknown token that they neither have nor need.
  if (spec.unknown_token) unknown_ = find(*spec.unknown_token);
}

void Bpe::add_merges(const StringList& merges) {
  const auto id_of = [&](std::string_view token) {
    const int32_t id = find(token);
    if (id == kNoToken) fail("a merge needs the token {:?}, which is not in the vocabulary", token);
    return id;
  };
  for (size_t i = 0; i < merges.size(); i += 2) {
    const int32_t left = id_of(merges[i]), right = id_of(merges[i + 1]);
    const std::string_view joined(merges[i].data(), merges[i].size() + merges[i + 1].size());  // they lie side by side
    merge_slots_[merge_slot(left, right)] = {left, right, static_cast<uint32_t>(i / 2), id_of(joined)};
  }
}

size_t Bpe::token_slot(std::string_view token, uint64_t hash) const {
  for (size_t at = hash;; ++at) {
    at &= token_slots_.size() - 1;
    const TokenSlot& slot = token_slots_[at];
    if (slot.index < 0 || (slot.hash == hash >> 32 && tokens_[slot.index] == token)) return at;
  }
}

size_t Bpe::merge_slot(int32_t left, int32_t right) const {
  const uint64_t key = static_cast<uint64_t>(left) << 24 ^ static_cast<uint64_t>(right);
  for (size_t at = key * 0x9E3779B97F4A7C15 >> 40;; ++at) {
    at &= merge_slots_.size() - 1;
    const MergeSlot& slot = merge_slots_[at];
    if (slot.result == kNoToken || (slot.left == left && slot.right == right)) return at;
  }
}

int32_t Bpe::index_of(std::string_view token) const { return token_slots_[token_slot(token, hash_of(token))].index; }

int32_t Bpe::find(std::string_view token) const {
  const int32_t index = index_of(token);
  return index < 0 ? kNoToken : ids_[index];
}

std::vector<std::string_view> Bpe::spellings() const {
  std::vector<std::string_view> by_id(ids_.empty() ? 0 : std::ranges::max(ids_) + 1);
  for (size_t index = 0; index < ids_.size(); ++index) by_id[ids_[index]] = tokens_[index];
  return by_id;
}

void Bpe::encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  const int32_t index = index_of(word);
  if (index >= 0 && (ignore_merges_ || merges_to_itself_[index].load(std::memory_order_relaxed))) {
    ids.push_back(ids_[index]);
    return;
  }
  split_into_characters(word, scratch);
  const auto& symbols = scratch.symbols;
  if (symbols.empty()) return;
  merge(scratch);
  for (int32_t at = 0; at >= 0; at = symbols[at].next) ids.push_back(symbols[at].id);
  if (index >= 0 && symbols[0].next < 0 && symbols[0].id == ids_[index]) {
    merges_to_itself_[index].store(true, std::memory_order_relaxed);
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
