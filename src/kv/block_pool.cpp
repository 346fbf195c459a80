#include "kv/block_pool.h"

#include <bit>

#include "base/error.h"

namespace quire {

BlockPool::BlockPool(int blocks) : size_(blocks) {
  QUIRE_CHECK(blocks > 0);
  blocks_.reserve(blocks);
  buckets_.assign(std::bit_ceil(static_cast<size_t>(blocks) * 2), kNoBlock);
}

BlockId BlockPool::allocate() {
  QUIRE_CHECK(available() > 0);
  BlockId block = oldest_;
  if (!empty_.empty()) {
    block = empty_.top();
    empty_.pop();
  } else if (std::ssize(blocks_) < size_) {
    block = static_cast<BlockId>(blocks_.size());
    blocks_.emplace_back();
  } else {
    leave_idle(block);
    drop_key(block);
  }
  blocks_[block].references = 1;
  ++held_;
  return block;
}

void BlockPool::share(BlockId block) {
  QUIRE_CHECK(blocks_[block].keyed == Keyed::indexed);
  if (blocks_[block].references++ > 0) return;
  leave_idle(block);
  ++held_;
}

void BlockPool::release(std::span<const BlockId> chain) {
  for (auto block = chain.rbegin(); block != chain.rend(); ++block) {
    Block& entry = blocks_[*block];
    QUIRE_CHECK(entry.references > 0);
    if (--entry.references > 0) continue;
    --held_;
    // The other copy may have left since, and would then be evicted ahead of this chain's tail.
    if (entry.keyed == Keyed::twin) enter_index(*block);
    if (entry.keyed == Keyed::indexed) {
      enter_idle(*block);
    } else {
      entry.keyed = Keyed::no;
      empty_.push(*block);
    }
  }
}

void BlockPool::publish(BlockId block, const BlockKey& key) {
  Block& entry = blocks_[block];
  QUIRE_CHECK(entry.references > 0 && entry.keyed == Keyed::no);
  entry.key = key;
  entry.keyed = Keyed::twin;
  enter_index(block);
}

void BlockPool::forget(BlockId block) {
  if (blocks_[block].references > 0) return drop_key(block);
  QUIRE_CHECK(blocks_[block].keyed == Keyed::indexed);
  evict(block);
}

void BlockPool::forget_idle() {
  while (oldest_ != kNoBlock) evict(oldest_);
}

BlockId BlockPool::find(const BlockKey& key) const {
  BlockId block = buckets_[bucket(key)];
  while (block != kNoBlock && blocks_[block].key != key) block = blocks_[block].same_bucket;
  return block;
}

// Takes the place of an idle copy, and yields to a held one.
void BlockPool::enter_index(BlockId block) {
  Block& entry = blocks_[block];
  if (const BlockId other = find(entry.key); other != kNoBlock) {
    if (blocks_[other].references > 0) return;
    evict(other);
  }
  entry.same_bucket = std::exchange(buckets_[bucket(entry.key)], block);
  entry.keyed = Keyed::indexed;
}

void BlockPool::drop_key(BlockId block) {
  Block& entry = blocks_[block];
  if (std::exchange(entry.keyed, Keyed::no) != Keyed::indexed) return;
  BlockId* link = &buckets_[bucket(entry.key)];
  while (*link != block) link = &blocks_[*link].same_bucket;
  *link = entry.same_bucket;
}

void BlockPool::evict(BlockId block) {
  leave_idle(block);
  drop_key(block);
  empty_.push(block);
}

void BlockPool::enter_idle(BlockId block) {
  blocks_[block].older = newest_;
  blocks_[block].newer = kNoBlock;
  (newest_ == kNoBlock ? oldest_ : blocks_[newest_].newer) = block;
  newest_ = block;
}

void BlockPool::leave_idle(BlockId block) {
  const Block& entry = blocks_[block];
  (entry.older == kNoBlock ? oldest_ : blocks_[entry.older].newer) = entry.newer;
  (entry.newer == kNoBlock ? newest_ : blocks_[entry.newer].older) = entry.older;
}

}  // namespace quire
