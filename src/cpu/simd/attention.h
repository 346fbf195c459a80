#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/tile.h"

// Attending to the paged cache.
namespace quire::cpu::QUIRE_ISA {

static_assert(kMaxHeadSize % kPanel == 0 && kKeyRun % kKeyTile == 0);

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
        padded_(divide_up(size_, kPanel) * kPanel),
        pages_(args.cache.pages, args.layer.cache_dtype),
        dot_(kBf16Dot && fits_bf16(args.q.dtype) && fits_bf16(args.layer.cache_dtype)),
        scale_(args.scale * scale_for(args.layer.cache_dtype, args.cache.k_scale) *
               scale_for(args.q.dtype, args.cache.q_scale)) {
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
      const Range columns = in_tile(all, position);
      const Slot coming = slot_at(next < all.end ? next : position + columns.begin);
      load_values(position, columns);
      score(queries, key_panel(position, columns), coming.key, position);
      Operands values = {memory_.scores, kKeyTile, memory_.values, kKeyTile, memory_.run.outputs, padded_, true};
      values.prefetch(coming.value.data(), kKeyTile * size_ * pages_.element_bytes(), queries.end - queries.begin);
      for (int64_t query = queries.begin; query < queries.end; query += kTileRows) {
        add_seen_values(values, {query, lesser(query + kTileRows, queries.end)}, position);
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

  static bool fits_bf16(DType type) { return type == DType::bf16 || type == DType::e4m3; }

  Slot slot_at(int64_t position) const {
    const int block_tokens = args_.layer.block_tokens;
    return find_slot(args_.layer, pages_, blocks_[position >> __builtin_ctz(block_tokens)],
                     position & (block_tokens - 1), kv_head_);
  }

  void start_query(int64_t query, int64_t head) {
    const Array in = Array(args_.q, 0).from(offsets_[query]);
    const Array copy = Array(memory_.queries, dot_ ? DType::bf16 : DType::f32).from(query * size_);
    for (int64_t i = 0; i < size_; i += kLanes) copy.store(i, in.load(i));
    const auto clear = [&](decltype(memory_.run)& sums) {
      std::memset(sums.outputs + query * padded_, 0, padded_ * sizeof(float));
      hn::Store(hn::Zero(kF32), kF32, sums.totals + query * kLanes);
      sums.peaks[query] = args_.sinks ? args_.sinks[head] : -kInfinity;
    };
    clear(memory_.run);
    clear(memory_.settled);
    if (args_.sinks) memory_.settled.totals[query * kLanes] = 1;
  }

  // These two read only blocks that hold some of `columns`. Other columns may be left with anything; no query takes
  // them.
  const std::byte* key_panel(int64_t position, Range columns) {
    const int64_t width = args_.layer.block_tokens;
    if (width >= kPanel) return slot_at(position).key;
    const int64_t bytes = column_bytes(args_.layer.cache_dtype);
    const int64_t lines = size_ * pages_.element_bytes() / bytes;
    constexpr int64_t kPiece = int64_t{2} * kMinBlockTokens;  // the shortest line
    for (int64_t first = columns.begin / width * width; first < columns.end; first += width) {
      const Slot slot = slot_at(position + first);
      for (int64_t line = 0; line < lines; ++line) {
        std::byte* to = memory_.gathered_keys + (line * kPanel + first) * bytes;
        const std::byte* from = slot.key + line * slot.key_stride;
        for (int64_t i = 0; i < slot.key_stride; i += kPiece) std::memcpy(to + i, from + i, kPiece);
      }
    }
    return memory_.gathered_keys;
  }

  void load_values(int64_t position, Range columns) {
    with_type(args_.layer.cache_dtype, [&]<DType kType>() {
      const int64_t size = size_;
      const int64_t padded = padded_;
      float* to = memory_.values + columns.begin * padded;
      for (int64_t column = columns.begin; column < columns.end;) {
        Array from(slot_at(position + column).value.data(), kType);
        const int64_t end = lesser(columns.end, (column | (args_.layer.block_tokens - 1)) + 1);
        for (; column < end; ++column, from = from.from(size), to += padded) {
          for (int64_t i = 0; i < size; i += kLanes) hn::Store(from.load(i), kF32, to + i);
          for (int64_t i = size; i < padded; i += kLanes) hn::Store(hn::Zero(kF32), kF32, to + i);
        }
      }
    });
  }

  // Leaves the queries' weights for the tile at `position`.
  void score(Range queries, const std::byte* keys, const std::byte* next_keys, int64_t position) {
    const int64_t words = dot_ ? size_ / 2 : size_;
    with_lines(args_.layer.cache_dtype, dot_, [&]<class Lines>(Lines) {
      multiply<Lines>({memory_.queries, words, keys, words / Lines::kDepth, memory_.scores, kKeyTile, false},
                      queries.begin, queries.end, next_keys, memory_.keys, [](int64_t, int64_t) {});
    });
    for (int64_t query = queries.begin; query < queries.end; ++query) weigh(query, seen(query, position));
  }

  // Turns a query's scores in `columns` into weights, and rescales its sums if its peak has risen.
  HWY_INLINE void weigh(int64_t query, Range columns) {
    constexpr int kVecs = kKeyTile / kLanes;
    float* row = memory_.scores + query * kKeyTile;
    if (args_.soft_cap != 0) {
      const Vec cap = splat(args_.soft_cap);
      for (int i = 0; i < kKeyTile; i += kLanes) {
        hn::Store(tanh(hn::Div(hn::Mul(hn::Load(kF32, row + i), splat(scale_)), cap)), kF32, row + i);
      }
    }
    const Vec scale = splat(args_.soft_cap != 0 ? args_.soft_cap : scale_);
    Vec scores[kVecs];
    Vec peaks = splat(-kInfinity);
#pragma GCC unroll 16
    for (int64_t v = 0; v < kVecs; ++v) {
      scores[v] = hn::Mul(hn::Load(kF32, row + v * kLanes), scale);
      if (columns.end - columns.begin < kKeyTile) {
        const auto offsets = hn::Iota(kU32, static_cast<uint32_t>(v * kLanes - columns.begin));
        const auto inside = hn::Lt(offsets, hn::Set(kU32, static_cast<uint32_t>(columns.end - columns.begin)));
        scores[v] = hn::IfThenElse(hn::RebindMask(kF32, inside), scores[v], splat(-kInfinity));
      }
      peaks = hn::Max(peaks, scores[v]);
    }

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
#pragma GCC unroll 16
    for (int64_t v = 0; v < kVecs; ++v) {
      const Vec weight = exp_negative(hn::Sub(scores[v], shift));
      hn::Store(weight, kF32, row + v * kLanes);
      total = hn::Add(total, weight);
    }
    hn::Store(total, kF32, memory_.run.totals + query * kLanes);
  }

  void add_values(Range queries, Range columns) {
    if (columns.begin >= columns.end) return;
    Operands operands = {memory_.scores + columns.begin,
                         kKeyTile,
                         memory_.values + columns.begin * padded_,
                         columns.end - columns.begin,
                         memory_.run.outputs,
                         padded_,
                         true};
    multiply_rows<F32Lines>(operands, queries.begin, queries.end);
  }

  // The queries take together the values that they all see, and one by one those before and after. A weight of zero
  // would not do, since a value that a query cannot see may be NaN.
  void add_seen_values(Operands& whole_tile, Range queries, int64_t position) {
    const int64_t shared_begin = seen(queries.end - 1, position).begin;
    const Range shared = {shared_begin, greater(shared_begin, seen(queries.begin, position).end)};
    if (shared.end - shared.begin == kKeyTile) return multiply_rows<F32Lines>(whole_tile, queries.begin, queries.end);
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
  Array pages_;
  bool dot_;     // queries are kept as bfloat16, for `bf16_dot`
  float scale_;  // of the scores
  int64_t count_;
  int64_t offsets_[kQueryTile];  // of each query, in `q` and in the output
  Range visible_[kQueryTile];    // the positions that each query sees
};

inline void attend(const AttendArgs& args, AttentionTask task, int kv_head, const Tensor& out, Scratch& scratch) {
  Attention(args, task, kv_head, scratch).run(out);
}

}  // namespace quire::cpu::QUIRE_ISA
