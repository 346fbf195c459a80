#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <set>
#include <stdexcept>
#include <vector>

#include "kv/grouped_cache.h"

namespace quire {
namespace {

using Blocks = std::vector<BlockId>;

// All in one bucket of the index.
BlockKey key(uint64_t number) { return {0, 0, 0, number}; }

// Holds new blocks with the keys first, first + 1, and so on.
Blocks hold(BlockPool& pool, int count, uint64_t first) {
  Blocks blocks;
  for (int i = 0; i < count; ++i) {
    blocks.push_back(pool.allocate());
    pool.publish(blocks.back(), key(first + i));
  }
  return blocks;
}

Blocks allocate(BlockPool& pool, int count) {
  Blocks blocks(count);
  for (BlockId& block : blocks) block = pool.allocate();
  return blocks;
}

TEST(KeyChain, AKeyDependsOnEveryTokenAndOnTheParent) {
  KeyChain chain;
  const auto next = [&](const BlockKey& parent, const std::vector<Token>& tokens) {
    return chain.next(parent, tokens);
  };
  const BlockKey first = next(chain.root(), {1, 2});
  EXPECT_EQ(first, next(chain.root(), {1, 2}));
  const std::set keys{chain.root(),
                      first,
                      next(chain.root(), {2, 1}),
                      next(chain.root(), {1, 2 + (1 << 24)}),
                      next(chain.root(), {1, 2, 0}),
                      next(chain.root(), {1, 2, 1, 2}),
                      next(first, {1, 2})};
  EXPECT_EQ(keys.size(), 7U);
  EXPECT_NE(chain.root(), KeyChain().root());
}

TEST(KeyChain, S1ASaltIsAFieldOfItsOwn) {
  KeyChain chain;
  EXPECT_EQ(chain.salted_root(""), chain.root());
  EXPECT_EQ(chain.salted_root("a"), chain.salted_root("a"));
  const std::set keys{chain.root(), chain.salted_root("a"), chain.salted_root({"a\0", 2}), chain.salted_root("aaaa"),
                      chain.next(chain.root(), std::vector<Token>{0x61616161})};
  EXPECT_EQ(keys.size(), 5U);
}

TEST(BlockPool, GivesEmptyThenUntouchedThenIdleBlocks) {
  BlockPool pool(6);
  const Blocks cached = hold(pool, 1, 0);
  const Blocks plain = allocate(pool, 3);
  EXPECT_EQ(plain, (Blocks{1, 2, 3}));
  pool.release(cached);
  pool.release(Blocks{2, 1, 3});
  EXPECT_EQ(pool.available(), 6);
  EXPECT_EQ(allocate(pool, 6), (Blocks{1, 2, 3, 4, 5, 0}));
  EXPECT_THROW(pool.allocate(), std::logic_error);
}

TEST(BlockPool, EvictsTheOldestChainTailFirst) {
  BlockPool pool(5);
  const Blocks older = hold(pool, 3, 0);
  const Blocks newer = hold(pool, 2, 10);
  pool.release(older);
  pool.release(newer);
  pool.share(older[0]);
  pool.release(Blocks{older[0]});
  EXPECT_EQ(allocate(pool, 5), (Blocks{older[2], older[1], newer[1], newer[0], older[0]}));
}

TEST(BlockPool, S2ARecycledBlockLosesItsKey) {
  BlockPool pool(3);
  pool.release(hold(pool, 3, 0));
  const Blocks recycled = hold(pool, 1, 7);
  EXPECT_EQ(pool.find(key(2)), kNoBlock);
  EXPECT_EQ(pool.find(key(7)), recycled[0]);
  EXPECT_EQ(pool.find(key(0)), 0);
  EXPECT_EQ(pool.find(key(1)), 1);
}

TEST(BlockPool, ASharedBlockIsHeldUntilItsLastRelease) {
  BlockPool pool(1);
  const Blocks blocks = hold(pool, 1, 0);
  pool.share(blocks[0]);
  pool.release(blocks);
  EXPECT_EQ(pool.available(), 0);
  pool.release(blocks);
  EXPECT_EQ(pool.available(), 1);
  EXPECT_THROW(pool.release(blocks), std::logic_error);
}

TEST(BlockPool, AHeldCopyReplacesAnIdleOne) {
  BlockPool pool(3);
  pool.release(hold(pool, 1, 0));
  const Blocks copy = hold(pool, 1, 0);
  EXPECT_EQ(pool.find(key(0)), copy[0]);
  EXPECT_EQ(pool.allocate(), 0);
}

TEST(BlockPool, AChainThroughACopyIsStillEvictedTailFirst) {
  BlockPool pool(3);
  const Blocks first = hold(pool, 1, 0);
  const Blocks second = hold(pool, 2, 0);
  EXPECT_EQ(pool.find(key(0)), first[0]);
  pool.release(first);
  pool.release(second);
  EXPECT_EQ(allocate(pool, 2), (Blocks{first[0], second[1]}));
  EXPECT_EQ(pool.find(key(0)), second[0]);
}

TEST(BlockPool, AForgottenBlockNeverReturnsToTheIndex) {
  BlockPool pool(4);
  const Blocks blocks = hold(pool, 3, 0);
  const Blocks copy = hold(pool, 1, 1);
  pool.forget(blocks[1]);
  pool.forget(copy[0]);
  pool.release(blocks);
  pool.release(copy);
  EXPECT_EQ(pool.find(key(0)), blocks[0]);
  EXPECT_EQ(pool.find(key(1)), kNoBlock);
  EXPECT_EQ(pool.find(key(2)), blocks[2]);
}

TEST(CacheSpec, A3TheBlocksInUseAreThoseOfTheWorstStep) {
  for (int window = 2; window < 20; ++window) {
    for (int step = 1; step < 20; ++step) {
      const CacheSpec group{.block_tokens = 4, .window = window};
      size_t worst = 0;
      for (int start = 0; start < 30; ++start) {
        std::set<int> touched;
        for (int position = std::max(0, start - window + 1); position < start + step; ++position) {
          touched.insert(position / 4);
        }
        ASSERT_EQ(group.first_block(start), *touched.begin());
        worst = std::max(worst, touched.size());
      }
      ASSERT_EQ(group.blocks_in_use(100, step), static_cast<int>(worst));
    }
  }
}

TEST(CacheSpec, TheLongestContextIsTheLastThatFits) {
  const std::vector<CacheSpec> groups{{.block_tokens = 4}, {.block_tokens = 4, .window = 9}};
  for (int blocks = 0; blocks < 40; ++blocks) {
    const int longest = static_cast<int>(context_tokens(groups, blocks, 8));
    EXPECT_LE(context_blocks(groups, longest, 8), blocks);
    EXPECT_GT(context_blocks(groups, longest + 1, 8), blocks);
  }
  EXPECT_EQ(context_tokens(std::span(groups).last(1), 4, 8), 16);
  EXPECT_GT(context_tokens(std::span(groups).last(1), 5, 8), INT_MAX);
}

// For every choice of the blocks that two groups have lost.
TEST(GroupedCache, A3AHitIsTheLongestThatEveryGroupCanServe) {
  constexpr int kEntries = 6;
  std::vector<BlockKey> keys(kEntries);
  for (int index = 0; index < kEntries; ++index) keys[index] = key(index);
  const auto key_at = [&](int index) -> const BlockKey& { return keys[index]; };
  for (const std::optional<int> first_window : {std::optional<int>(), std::optional(2), std::optional(13)}) {
    const std::vector<CacheSpec> groups{{.block_tokens = 4, .window = first_window}, {.block_tokens = 4, .window = 9}};
    for (unsigned lost = 0; lost < 1U << 2 * kEntries; ++lost) {
      GroupedCache cache(groups, 2 * kEntries, 8);
      BlockTable table;
      std::vector<BlockGrant> grants;
      cache.extend(table, 0, kEntries, {0, grants});
      for (int index = 0; index < kEntries; ++index) cache.publish(table, index, keys[index]);
      BlockTable doomed = table;
      for (int place = 0; place < 2 * kEntries; ++place)
        doomed[place] = (lost >> place & 1) != 0 ? table[place] : kNoBlock;
      cache.forget(doomed, 0, key_at);

      BlockTable expected;
      for (int end = 1; end <= kEntries; ++end) {
        BlockTable needed(table.begin(), table.begin() + ptrdiff_t{2} * end);
        bool served = true;
        for (int place = 0; place < 2 * end; ++place) {
          if (place / 2 < groups[place % 2].first_block(4 * end)) needed[place] = kNoBlock;
          served &= needed[place] == kNoBlock || doomed[place] == kNoBlock;
        }
        if (served) expected = needed;
      }
      ASSERT_EQ(cache.find(kEntries, key_at), expected) << lost;
    }
  }
}

}  // namespace
}  // namespace quire
