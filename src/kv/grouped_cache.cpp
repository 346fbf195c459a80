#include "kv/grouped_cache.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace quire {
namespace {

// Groups hold different layers of the same tokens. Finding two digests this far apart is as hard as finding equal ones.
BlockKey in_group(BlockKey key, int group) {
  key[0] += group * uint64_t{0x9e3779b97f4a7c15};
  return key;
}

}  // namespace

GroupedCache::GroupedCache(std::vector<CacheSpec> groups, int blocks, int step_tokens)
    : groups_(std::move(groups)),
      count_(static_cast<int>(groups_.size())),
      windowed_(static_cast<int>(std::ranges::count_if(groups_, [](auto& group) { return group.window.has_value(); }))),
      step_tokens_(step_tokens),
      pool_(blocks) {
  QUIRE_CHECK(count_ > 0 && groups_.front().block_tokens > 0);
  for (const CacheSpec& group : groups_) {
    QUIRE_CHECK(group.block_tokens == groups_.front().block_tokens && group.window.value_or(2) >= 2);
  }
}

BlockTable GroupedCache::find(int most, KeyAt key) const {
  BlockTable prefix;
  const auto look_up = [&](int index, int group) {
    return (prefix[place(index, group)] = pool_.find(in_group(key(index), group))) != kNoBlock;
  };

  // Without a window, a group serves up to its first miss.
  int end = 0;
  for (bool found = true; found && end < most; end += found ? 1 : 0) {
    prefix.resize(place(end + 1, 0), kNoBlock);
    for (int group = 0; found && group < count_; ++group) found = groups_[group].window || look_up(end, group);
  }

  // With one, a miss rules out every end whose window it is in, so the search goes on from there.
  const int block_tokens = groups_.front().block_tokens;
  for (int index = end - 1; windowed_ > 0 && index >= 0; --index) {
    for (int group = 0; group < count_; ++group) {
      const CacheSpec& spec = groups_[group];
      if (spec.window && index >= spec.first_block(end * block_tokens) && !look_up(index, group)) end = index;
    }
  }
  prefix.resize(place(end, 0));
  return prefix;
}

int GroupedCache::cost(const BlockTable& prefix, int entries, bool grows) const {
  const int found = this->entries(prefix);
  int sum = 0;
  for (int group = 0; group < count_; ++group) {
    int blocks = entries - found + (grows && groups_[group].window ? 1 : 0);
    for (int index = first_held(prefix, group, found); index < found; ++index) {
      blocks += pool_.references(prefix[place(index, group)]) == 0 ? 1 : 0;
    }
    sum += groups_[group].blocks_in_use(blocks, step_tokens_);
  }
  return sum;
}

void GroupedCache::share(const BlockTable& prefix, Grants grants) {
  const int end = entries(prefix);
  for (int group = 0; group < count_; ++group) {
    for (int index = first_held(prefix, group, end); index < end; ++index) {
      pool_.share(prefix[place(index, group)]);
      grants.list.push_back({grants.row, group, index, prefix[place(index, group)]});
    }
  }
}

void GroupedCache::reserve(BlockTable& table, int entries, Grants grants) {
  const int begin = this->entries(table);
  while (table.size() < place(entries, 0)) table.push_back(kNoBlock);  // usually once, which `resize` is slow at
  for (int group = 0; group < count_; ++group) {
    if (!groups_[group].window) allocate(table, group, begin, entries, grants);
  }
}

void GroupedCache::extend(BlockTable& table, int begin, int end, Grants grants) {
  reserve(table, end, grants);
  for (int group = 0; group < count_; ++group) {
    if (groups_[group].window) allocate(table, group, begin, end, grants);
  }
}

void GroupedCache::publish(const BlockTable& table, int index, const BlockKey& key) {
  for (int group = 0; group < count_; ++group) pool_.publish(table[place(index, group)], in_group(key, group));
}

// The oldest go first, and so are evicted first: a later window is the likelier to be wanted again.
void GroupedCache::slide(BlockTable& table, int position) {
  int begin = entries(table);
  int end = 0;
  for (int group = 0; group < count_; ++group) {
    if (!groups_[group].window) continue;
    const int kept = groups_[group].first_block(position);
    begin = std::min(begin, first_held(table, group, kept));
    end = std::max(end, kept);
  }
  for (int index = begin; index < end; ++index) {
    for (int group = 0; group < count_; ++group) {
      BlockId& block = table[place(index, group)];
      if (block == kNoBlock || index >= groups_[group].first_block(position)) continue;
      pool_.release({&block, 1});
      block = kNoBlock;
    }
  }
}

void GroupedCache::release(BlockTable& table) {
  if (windowed_ > 0) std::erase(table, kNoBlock);
  pool_.release(table);
  table.clear();
}

int GroupedCache::freed_by_slide(const BlockTable& table, int position) const {
  int freed = 0;
  for (int group = 0; group < count_; ++group) {
    const int kept = groups_[group].first_block(position);
    for (int index = first_held(table, group, kept); index < kept; ++index) {
      freed += pool_.references(table[place(index, group)]) == 1 ? 1 : 0;
    }
  }
  return freed;
}

int GroupedCache::freed_by_release(const BlockTable& table) const {
  return static_cast<int>(
      std::ranges::count_if(table, [&](BlockId block) { return block != kNoBlock && pool_.references(block) == 1; }));
}

void GroupedCache::forget(const BlockTable& table, int published, KeyAt key) {
  for (int index = 0; index < entries(table); ++index) {
    for (int group = 0; group < count_; ++group) {
      BlockId block = table[place(index, group)];
      if (block == kNoBlock && index < published) block = pool_.find(in_group(key(index), group));
      if (block != kNoBlock) pool_.forget(block);
    }
  }
}

// Where the run of blocks starts that ends at `end`.
int GroupedCache::first_held(const BlockTable& table, int group, int end) const {
  if (!groups_[group].window) return 0;
  while (end > 0 && table[place(end - 1, group)] != kNoBlock) --end;
  return end;
}

void GroupedCache::allocate(BlockTable& table, int group, int begin, int end, Grants grants) {
  for (int index = begin; index < end; ++index) {
    table[place(index, group)] = pool_.allocate();
    grants.list.push_back({grants.row, group, index, table[place(index, group)]});
  }
}

}  // namespace quire
