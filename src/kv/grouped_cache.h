#pragma once

#include <vector>

#include "base/function_ref.h"
#include "kv/block_pool.h"
#include "step/plan.h"

namespace quire {

// One sequence's blocks: entry `index` of a group's table is at index * groups + group. A group with a window has one
// unbroken run of blocks, and kNoBlock behind and ahead of it.
using BlockTable = std::vector<BlockId>;

// Keeps the block tables of all cache groups over one pool. A group without a window holds all of a sequence. One with
// a window takes blocks as the steps that write them are planned, and gives them back as the window passes.
class GroupedCache {
 public:
  using KeyAt = FunctionRef<const BlockKey&(int index)>;

  // Where new entries are reported.
  struct Grants {
    Row row;
    std::vector<BlockGrant>& list;
  };

  GroupedCache(std::vector<CacheSpec> groups, int blocks, int step_tokens);

  int groups() const { return count_; }
  int windowed() const { return windowed_; }  // groups
  int available() const { return pool_.available(); }
  int held() const { return pool_.held(); }
  int entries(const BlockTable& table) const { return static_cast<int>(table.size()) / count_; }

  // The longest prefix, of at most `most` entries, that every group can go on from. Its blocks are not yet held.
  BlockTable find(int most, KeyAt key) const;

  // The most of `available()` that a sequence takes on its way from `prefix` to `entries`. If it `grows` beyond, that
  // includes a further block for each group whose window is not full by then.
  int cost(const BlockTable& prefix, int entries, bool grows) const;

  // Holds what `find` gave.
  void share(const BlockTable& prefix, Grants grants);

  // Lengthens the tables of the groups without a window to `entries`.
  void reserve(BlockTable& table, int entries, Grants grants);

  // Gives every group the entries from `begin` to `end`. All have those before, or have passed them.
  void extend(BlockTable& table, int begin, int end, Grants grants);

  // The blocks that `extend` takes for one entry.
  int lacking(const BlockTable& table, int index) const { return index < entries(table) ? windowed_ : count_; }

  // Gives one full entry of every group its key.
  void publish(const BlockTable& table, int index, const BlockKey& key);

  // Gives back the blocks that no token from `position` on reads. They stay in the index.
  void slide(BlockTable& table, int position);

  // Gives back all, and empties the table.
  void release(BlockTable& table);

  // How many blocks those two would make available.
  int freed_by_slide(const BlockTable& table, int position) const;
  int freed_by_release(const BlockTable& table) const;

  // Takes a sequence's blocks out of the index, with those of its first `published` entries that it has given back.
  void forget(const BlockTable& table, int published, KeyAt key);

  void forget_idle() { pool_.forget_idle(); }

 private:
  size_t place(int index, int group) const { return static_cast<size_t>(index) * count_ + group; }
  int first_held(const BlockTable& table, int group, int end) const;
  void allocate(BlockTable& table, int group, int begin, int end, Grants grants);

  std::vector<CacheSpec> groups_;
  int count_;
  int windowed_;
  int step_tokens_;
  BlockPool pool_;
};

}  // namespace quire
