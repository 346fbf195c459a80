#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/tile.h"

// Attending to the paged cache.
namespace quire::cpu::QUIRE_ISA {

static_assert(kKeyTile % kPanel == 0 && kMaxHeadSize % kPanel == 0 && kKeyGroup % kLanes == 0 &&
              kKeyRun % kKeyTile == 0);

// One task's queries against one KV head, by a running softmax. Tiles of keys start at multiples of kKeyTile, and a
// query takes only the terms that it sees, so its arithmetic is the same whichever queries share its task.
class Attention {
 public:
  Attention(const AttendArgs& args, AttentionTask task, int kv_head, Scratch& scratch)
      : args_(args),
        memory_(scratch.attention),
        blocks_(args.tables.blocks + int64_t{args.batch.rows[task.seq]} * args.tables.max_blocks),
        kv_head_(kv_head),
        size_(args.layer.head_size),
        padded_((size_ + kPanel - 1) / kPanel * kPanel) {
    const int64_t group = args.layer.heads / args.layer.kv_heads;
    const int64_t start = args.batch.starts[task.seq];
    const int64_t tokens = args.batch.starts[task.seq + 1] - start;
    count_ = lesser(kQueryTile, tokens * group - task.first_query);
    for (int64_t query = 0; query < count_; ++query) {
      const int64_t token = (task.first_query + query) / group;
      const int64_t head = kv_head * group + (task.first_query + query) % group;
      offsets_[query] = ((start + token) * args.layer.heads + head) * size_;
      const int64_t end = args.batch.lengths[task.seq] - tokens + token + 1;
      visible_[query] = {args.layer.window > 0 ? greater(0, end - args.layer.window) : 0, end};
      start_query(query, head);
    }
  }

  void run(const Tensor& out) {
    const Range all = {visible_[0].begin, visible_[count_ - 1].end};
    Range queries = {0, 0};  // those that see some of the tile
    for (int64_t position = all.begin / kKeyTile * kKeyTile; position < all.end; position += kKeyTile) {
      const int64_t next = position + kKeyTile;
      while (visible_[queries.begin].end <= position) ++queries.begin;
      while (queries.end < count_ && visible_[queries.end].begin < next) ++queries.end;
      load_tile(position, in_tile(all, position));
      multiply<F32Lines>({memory_.queries, size_, memory_.keys, size_, memory_.scores, kKeyTile, false}, queries.begin,
                         queries.end);
      for (int64_t query = queries.begin; query < queries.end; ++query) weigh(query, seen(query, position));
      for (int64_t query = queries.begin; query < queries.end; query += kTileRows) {
        add_seen_values({query, lesser(query + kTileRows, queries.end)}, position);
      }
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        if (next % kKeyRun == 0 || next >= visible_[query].end) settle(query);
      }
    }
    store_outputs(out);
  }

 private:
  struct Range {
    int64_t begin;
    int64_t end;
  };

  // Which columns of the tile at `position` hold these positions.
  static Range in_tile(Range positions, int64_t position) {
    return {greater(0, positions.begin - position), lesser(kKeyTile, positions.end - position)};
  }

  Range seen(int64_t query, int64_t position) const { return in_tile(visible_[query], position); }

  void start_query(int64_t query, int64_t head) {
    const CacheLayer& cache = args_.cache;
    const Vec scale = splat(args_.scale * scale_for(args_.layer.cache_dtype, cache.k_scale) *
                            scale_for(args_.q.dtype, cache.q_scale));
    const Array in = Array(args_.q, 0).from(offsets_[query]);
    for (int64_t i = 0; i < size_; i += kLanes) {
      hn::Store(hn::Mul(in.load(i), scale), kF32, memory_.queries + query * size_ + i);
    }
    const auto clear = [&](decltype(memory_.run)& sums) {
      std::memset(sums.outputs + query * padded_, 0, padded_ * sizeof(float));
      hn::Store(hn::Zero(kF32), kF32, sums.totals + query * kLanes);
      sums.peaks[query] = args_.sinks ? args_.sinks[head] : -kInfinity;
    };
    clear(memory_.run);
    clear(memory_.settled);
    if (args_.sinks) memory_.settled.totals[query * kLanes] = 1;
  }

  void load_tile(int64_t position, Range columns) {
    switch (args_.layer.cache_dtype) {
      case DType::bf16: return load_tile<DType::bf16>(position, columns);
      case DType::f16: return load_tile<DType::f16>(position, columns);
      case DType::e4m3: return load_tile<DType::e4m3>(position, columns);
      case DType::e5m2: return load_tile<DType::e5m2>(position, columns);
      default: return load_tile<DType::f32>(position, columns);
    }
  }

  // Reads only blocks that hold some of `columns`. Other columns may be left with anything; no query takes them.
  template <DType kType>
  void load_tile(int64_t position, Range columns) {
    const int64_t size = size_;
    const int64_t padded = padded_;
    const int block_tokens = args_.layer.block_tokens;
    const Array pages(args_.cache.pages, kType);
    for (int64_t first = columns.begin / kKeyGroup * kKeyGroup; first < columns.end; first += kKeyGroup) {
      const int64_t at = position + first;
      const Slot slot = find_slot(args_.layer, pages, blocks_[at / block_tokens], at % block_tokens, kv_head_);
      float* keys = memory_.keys + first;
      for (int64_t i = 0; i < size; ++i, keys += kKeyTile) {
        for (int lane = 0; lane < kKeyGroup; lane += kLanes) {
          hn::Store(slot.key.load(i * kKeyGroup + lane), kF32, keys + lane);
        }
      }
      float* values = memory_.values + first * padded;
      for (int64_t token = 0; token < lesser(kKeyGroup, columns.end - first); ++token, values += padded) {
        for (int64_t i = 0; i < padded; i += kLanes) {
          hn::Store(i < size ? slot.value.load(token * size + i) : hn::Zero(kF32), kF32, values + i);
        }
      }
    }
  }

  // Turns a query's scores in `columns` into weights, and rescales its sums if its peak has risen.
  void weigh(int64_t query, Range columns) {
    float* scores = memory_.scores + query * kKeyTile;
    if (args_.soft_cap != 0) {
      const Vec cap = splat(args_.soft_cap);
      for (int i = 0; i < kKeyTile; i += kLanes) {
        hn::Store(hn::Mul(tanh(hn::Div(hn::Load(kF32, scores + i), cap)), cap), kF32, scores + i);
      }
    }
    for (int64_t i = 0; i < columns.begin; ++i) scores[i] = -kInfinity;
    for (int64_t i = columns.end; i < kKeyTile; ++i) scores[i] = -kInfinity;
    Vec peaks = hn::Load(kF32, scores);
    for (int i = kLanes; i < kKeyTile; i += kLanes) peaks = hn::Max(peaks, hn::Load(kF32, scores + i));

    float& peak = memory_.run.peaks[query];
    Vec total = hn::Load(kF32, memory_.run.totals + query * kLanes);
    if (!hn::AllFalse(kF32, hn::Gt(peaks, splat(peak)))) {
      const float risen = hn::ReduceMax(kF32, peaks);
      const Vec factor = exp_negative(splat(peak - risen));
      peak = risen;
      total = hn::Mul(total, factor);
      float* output = memory_.run.outputs + query * padded_;
      for (int64_t i = 0; i < size_; i += kLanes) {
        hn::Store(hn::Mul(hn::Load(kF32, output + i), factor), kF32, output + i);
      }
    }
    const Vec shift = splat(peak);
    for (int i = 0; i < kKeyTile; i += kLanes) {
      const Vec weight = exp_negative(hn::Sub(hn::Load(kF32, scores + i), shift));
      hn::Store(weight, kF32, scores + i);
      total = hn::Add(total, weight);
    }
    hn::Store(total, kF32, memory_.run.totals + query * kLanes);
  }

  void add_values(Range queries, Range columns) {
    if (columns.begin >= columns.end) return;
    multiply<F32Lines>({memory_.scores + columns.begin, kKeyTile, memory_.values + columns.begin * padded_,
                        columns.end - columns.begin, memory_.run.outputs, padded_, true},
                       queries.begin, queries.end);
  }

  // The queries take together the values that they all see, and one by one those before and after. A weight of zero
  // would not do, since a value that a query cannot see may be NaN.
  void add_seen_values(Range queries, int64_t position) {
    const int64_t shared_begin = seen(queries.end - 1, position).begin;
    const Range shared = {shared_begin, greater(shared_begin, seen(queries.begin, position).end)};
    if (shared.end - shared.begin == kKeyTile) return add_values(queries, shared);
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      const Range own = seen(query, position);
      add_values({query, query + 1}, {own.begin, lesser(own.end, shared.begin)});
    }
    add_values(queries, shared);
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      add_values({query, query + 1}, {shared.end, seen(query, position).end});
    }
  }

  // Moves a query's sums over this run to its settled ones.
  void settle(int64_t query) {
    auto& run = memory_.run;
    auto& settled = memory_.settled;
    const Vec factor = exp_negative(splat(settled.peaks[query] - run.peaks[query]));
    settled.peaks[query] = run.peaks[query];
    const auto move = [&](float* from, float* to) {
      hn::Store(hn::MulAdd(hn::Load(kF32, to), factor, hn::Load(kF32, from)), kF32, to);
      hn::Store(hn::Zero(kF32), kF32, from);
    };
    move(run.totals + query * kLanes, settled.totals + query * kLanes);
    const int64_t first = query * padded_;
    for (int64_t i = first; i < first + size_; i += kLanes) move(run.outputs + i, settled.outputs + i);
  }

  void store_outputs(const Tensor& out) const {
    for (int64_t query = 0; query < count_; ++query) {
      const float total = hn::ReduceSum(kF32, hn::Load(kF32, memory_.settled.totals + query * kLanes));
      const Vec factor = splat(scale_for(args_.layer.cache_dtype, args_.cache.v_scale) / total);
      const Array result = Array(out, 0).from(offsets_[query]);
      for (int64_t i = 0; i < size_; i += kLanes) {
        result.store(i, hn::Mul(hn::Load(kF32, memory_.settled.outputs + query * padded_ + i), factor));
      }
    }
  }

  const AttendArgs& args_;
  decltype(Scratch::attention)& memory_;
  const int32_t* blocks_;
  int kv_head_;
  int64_t size_;
  int64_t padded_;  // the stride of values and outputs
  int64_t count_;
  int64_t offsets_[kQueryTile];  // of each query, in `q` and in the output
  Range visible_[kQueryTile];    // the positions that each query sees
};

inline void attend(const AttendArgs& args, AttentionTask task, int kv_head, const Tensor& out, Scratch& scratch) {
  Attention(args, task, kv_head, scratch).run(out);
}

}  // namespace quire::cpu::QUIRE_ISA
