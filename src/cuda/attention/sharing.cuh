#pragma once

#include <cstdint>

#include "cuda/attention/line.cuh"

namespace quire::cuda {

// Finds the sequences of one token whose block tables start alike, and forms them into tiles that read those blocks
// once. It lies in shared memory.
//
// A sort by a few hashed block ids gives each sequence a place beside its like. That only proposes: what neighbours
// have in common is then counted id by id.
class Sharing {
 public:
  // Whether the tiles are worth running. All threads call it together.
  __device__ bool find(const Plan& plan, const Batch& batch, const RowTables& tables, int block_shift) {
    const int seqs = min(batch.seqs, kMaxMembers);
    const int self = threadIdx.x;
    const auto table = [&](int seq) {
      const bool decodes = batch.starts[seq + 1] - batch.starts[seq] == 1;
      return Table{tables.blocks + int64_t{batch.rows[seq]} * tables.max_blocks,
                   decodes ? (batch.lengths[seq] - 1) >> block_shift : 0};
    };
    if (self == 0) saving_ = common_[0] = common_[seqs] = 0;
    if (self < seqs) marks_[self] = mark(table(self), block_shift) << kSeqBits | self;
    __syncthreads();
    if (self < seqs) {
      int place = 0;
      for (int seq = 0; seq < seqs; ++seq) place += marks_[seq] < marks_[self] ? 1 : 0;
      places_[self] = place;
      seqs_[place] = self;
    }
    __syncthreads();
    for (int place = 1 + self / kWarp; place < seqs; place += kMaxThreads / kWarp) {
      const auto first_hash = [&](int at) { return marks_[seqs_[at]] >> (kSeqBits + (kProbes - 1) * kHashBits); };
      const bool alike = first_hash(place) != 0 && first_hash(place) == first_hash(place - 1);
      const int blocks = alike ? count_common(table(seqs_[place - 1]), table(seqs_[place])) : 0;
      if (self % kWarp == 0) common_[place] = blocks << block_shift;
    }
    __syncthreads();
    if (self < seqs && common_[self] == 0) {
      int place = self;
      do {
        place = form_tile(plan.group, place);
      } while (common_[place] > 0);
    }
    __syncthreads();
    return saving_ > plan.min_saving;
  }

  __device__ int place(int seq) const { return places_[seq]; }
  __device__ int seq(int place) const { return seqs_[place]; }
  // How many of its first keys a place leaves to its tile; 0 if it is in none.
  __device__ int keys(int place) const { return keys_[place]; }
  // Of the tile that starts at a place; 0 if none does.
  __device__ int members(int place) const { return members_[place]; }

 private:
  static constexpr int kFirstProbe = 256;  // keys; each further probe is twice as deep
  static constexpr int kProbes = 6;
  static constexpr int kHashBits = 9;
  static constexpr int kSeqBits = 10;
  static_assert(kMaxMembers <= 1 << kSeqBits && kMaxMembers <= kMaxThreads && kProbes * kHashBits + kSeqBits <= 64);

  // The blocks that a sequence may share: those before its new token's.
  struct Table {
    const int32_t* blocks;
    int count;
  };

  // A hash is 0 only where the table is too short.
  __device__ static Count mark(Table table, int block_shift) {
    Count hashes = 0;
#pragma unroll
    for (int probe = 0; probe < kProbes; ++probe) {
      const int index = (kFirstProbe << probe >> block_shift) - 1;
      const uint32_t mixed = index < table.count ? static_cast<uint32_t>(table.blocks[index]) * 0x9e3779b1U : 0;
      hashes = hashes << kHashBits | (index < table.count ? 1 + (mixed >> 8) % ((1 << kHashBits) - 1) : 0);
    }
    return hashes;
  }

  // By a warp. It does not stop at a difference, so that its reads need not wait for each other.
  __device__ static int count_common(Table a, Table b) {
    const int count = min(a.count, b.count);
    int left = 0;  // from the first difference on
#pragma unroll 4
    for (int i = threadIdx.x % kWarp; i < count; i += kWarp)
      left = max(left, a.blocks[i] != b.blocks[i] ? count - i : 0);
    return count - lane_reduce(left, Max());
  }

  // Takes in the places from `first` while that saves reads, and returns the next one.
  __device__ int form_tile(int group, int first) {
    int members = 1;
    int keys = common_[first + 1];
    for (; (members + 1) * group <= kDecodeRows && common_[first + members] > 0; ++members) {
      const int fewer = min(keys, common_[first + members]);
      const bool better_with_next = common_[first + members + 1] > 2 * fewer;
      if (better_with_next || members * fewer < (members - 1) * keys) break;
      keys = fewer;
    }
    // Merging costs each member about a round.
    const int saved = members * (keys / round_keys(group) - 1) - cost(members * group, keys);
    for (int place = first; place < first + members; ++place) {
      keys_[place] = saved > 0 ? keys : 0;
      members_[place] = saved > 0 && place == first ? members : 0;
    }
    if (saved > 0) atomicAdd(&saving_, saved);
    return first + members;
  }

  Count marks_[kMaxMembers];  // by sequence, as `places_` is
  int places_[kMaxMembers];
  int seqs_[kMaxMembers];
  int common_[kMaxMembers + 1];  // keys that a place has in common with the one before
  int keys_[kMaxMembers];
  int members_[kMaxMembers];
  int saving_;  // in rounds
};

}  // namespace quire::cuda
