#pragma once

#include <functional>
#include <queue>
#include <span>
#include <vector>

#include "kv/block_key.h"
#include "step/plan.h"

namespace quire {

inline constexpr BlockId kNoBlock = -1;

// The cache's blocks: who holds them, and which can be found by key. A block is held (it has references), idle (it has
// none, but the index remembers it) or empty. Idle and empty blocks are both available.
class BlockPool {
 public:
  explicit BlockPool(int blocks);

  int available() const { return size_ - held_; }
  int held() const { return held_; }
  int references(BlockId block) const { return blocks_[block].references; }

  // One of `available()`, with one reference and no key. Blocks that were used before come first, lowest id first,
  // since a CPU commits pages as they are touched; then untouched ones; then the one that has been idle longest.
  BlockId allocate();

  // Adds a reference to a block that `find` returned.
  void share(BlockId block);

  // Drops a reference to each block of a sequence, given first to last. Its tail will be evicted before its head.
  void release(std::span<const BlockId> chain);

  // Gives a held block its key. If another held block has that key too, the index keeps the other for now.
  void publish(BlockId block, const BlockKey& key);

  // Takes a block's key away, because its contents cannot be trusted.
  void forget(BlockId block);

  // Empties every idle block.
  void forget_idle();

  // kNoBlock on a miss.
  BlockId find(const BlockKey& key) const;

 private:
  enum class Keyed : uint8_t { no, indexed, twin };

  struct Block {
    BlockKey key{};
    int references = 0;
    BlockId same_bucket = kNoBlock;
    BlockId older = kNoBlock;  // neighbours among the idle
    BlockId newer = kNoBlock;
    Keyed keyed = Keyed::no;
  };

  size_t bucket(const BlockKey& key) const { return key[0] & (buckets_.size() - 1); }
  void enter_index(BlockId block);
  void drop_key(BlockId block);
  void evict(BlockId block);
  void enter_idle(BlockId block);
  void leave_idle(BlockId block);

  int size_;
  int held_ = 0;
  std::vector<Block> blocks_;     // those that were ever handed out
  std::vector<BlockId> buckets_;  // the index: a power of two of chains, linked through the blocks
  std::priority_queue<BlockId, std::vector<BlockId>, std::greater<>> empty_;
  BlockId oldest_ = kNoBlock;
  BlockId newest_ = kNoBlock;
};

}  // namespace quire
