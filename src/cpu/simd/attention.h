#pragma once

#include "cpu/simd/rows.h"
#include "cpu/simd/tile.h"

// Writing the paged cache, and attending to it.
namespace quire::cpu::QUIRE_ISA {

static_assert(kKeyTile % kPanel == 0 && kMaxHeadSize % kPanel == 0 && kKeyGroup % kLanes == 0);

// Where one KV head of one slot lies.
struct Slot {
  Array key;  // with a stride of kKeyGroup
  Array value;
};

HWY_INLINE Slot find_slot(const AttentionDesc& layer, const CacheLayer& cache, int64_t block, int64_t offset,
                          int head) {
  const int64_t size = layer.head_size;
  const int64_t part = layer.block_tokens * size;
  const Array keys = Array(cache.pages, layer.cache_dtype).from((block * layer.kv_heads + head) * 2 * part);
  const int64_t lane = offset % kKeyGroup;
  return {keys.from((offset - lane) * size + lane), keys.from(part + offset * size)};
}

HWY_INLINE float cache_scale(const AttentionDesc& layer, float scale) {
  return layer.cache_dtype == DType::e4m3 ? scale : 1;
}

inline void rope_store(const RopeStoreArgs& args, int64_t token) {
  const AttentionDesc& layer = args.layer;
  const int64_t size = layer.head_size;
  const int64_t half = size / 2;
  float cosines[kMaxHeadSize / 2];
  float sines[kMaxHeadSize / 2];
  for (int64_t i = 0; i < half; ++i) {
    const float angle = static_cast<float>(args.batch.positions[token]) * args.frequencies[i];
    cosines[i] = __builtin_cosf(angle);
    sines[i] = __builtin_sinf(angle);
  }

  const auto rotate = [&](Array in, const float* norm, float scale, Array out) {
    float normed[kMaxHeadSize];
    if (norm) {
      rms_norm(in, norm, args.eps, Array(normed), size);
      in = Array(normed);
    }
    for (int64_t i = 0; i < half; i += kLanes) {
      const Vec x = in.load(i, half);
      const Vec y = in.load(half + i, size);
      const Vec cosine = Array(cosines).load(i, half);
      const Vec sine = Array(sines).load(i, half);
      out.store(i, half, hn::Div(hn::NegMulAdd(y, sine, hn::Mul(x, cosine)), splat(scale)));
      out.store(half + i, size, hn::Div(hn::MulAdd(x, sine, hn::Mul(y, cosine)), splat(scale)));
    }
  };

  const Array qkv(args.qkv, token);
  for (int head = 0; head < layer.heads; ++head) {
    rotate(qkv.from(head * size), args.q_norm, 1, Array(args.q, token).from(head * size));
  }

  const int64_t number = args.batch.slots[token];
  if (number < 0) return;
  const Vec v_scale = splat(cache_scale(layer, args.cache.v_scale));
  for (int head = 0; head < layer.kv_heads; ++head) {
    const Slot slot = find_slot(layer, args.cache, number / layer.block_tokens, number % layer.block_tokens, head);
    const Array key = qkv.from((layer.heads + head) * size);
    float stored[kMaxHeadSize];
    rotate(key, args.k_norm, cache_scale(layer, args.cache.k_scale), Array(stored, layer.cache_dtype));
    slot.key.spread(stored, size, kKeyGroup);
    const Array value = key.from(layer.kv_heads * size);
    for (int64_t i = 0; i < size; i += kLanes) slot.value.store(i, hn::Div(value.load(i), v_scale));
  }
}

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
      ends_[query] = args.batch.lengths[task.seq] - tokens + token + 1;
    }
  }

  void run(const Tensor& out) {
    load_queries();
    const int64_t end = ends_[count_ - 1];
    int64_t first = 0;  // queries before it have seen all their keys
    for (int64_t position = 0; position < end; position += kKeyTile) {
      while (ends_[first] <= position) ++first;
      load_tile(position, lesser(kKeyTile, end - position));
      multiply<F32Lines>({memory_.queries, size_, memory_.keys, size_, memory_.scores, kKeyTile, false}, first, count_);
      for (int64_t query = first; query < count_; ++query) weigh(query, seen(query, position));
      for (int64_t query = first; query < count_; query += kTileRows) {
        const int64_t stop = lesser(query + kTileRows, count_);
        const int64_t shared = seen(query, position);
        add_values(query, stop, 0, shared);
        for (int64_t later = query + 1; later < stop; ++later) {
          add_values(later, later + 1, shared, seen(later, position));
        }
      }
    }
    store_outputs(out);
  }

 private:
  int64_t seen(int64_t query, int64_t position) const { return lesser(kKeyTile, ends_[query] - position); }

  void load_queries() {
    const Vec scale = splat(args_.scale * cache_scale(args_.layer, args_.cache.k_scale));
    for (int64_t query = 0; query < count_; ++query) {
      const Array in = Array(args_.q, 0).from(offsets_[query]);
      for (int64_t i = 0; i < size_; i += kLanes) {
        hn::Store(hn::Mul(in.load(i), scale), kF32, memory_.queries + query * size_ + i);
      }
      memory_.peaks[query] = -kInfinity;
    }
    std::memset(memory_.outputs, 0, count_ * padded_ * sizeof(float));
    std::memset(memory_.totals, 0, count_ * kLanes * sizeof(float));
  }

  // Columns of `keys` from `count` on may hold anything; `weigh` drops their scores.
  void load_tile(int64_t position, int64_t count) {
    const int64_t size = size_;
    const int64_t padded = padded_;
    const int block_tokens = args_.layer.block_tokens;
    for (int64_t first = 0; first < count; first += kKeyGroup) {
      const int64_t at = position + first;
      const Slot slot = find_slot(args_.layer, args_.cache, blocks_[at / block_tokens], at % block_tokens, kv_head_);
      float* keys = memory_.keys + first;
      for (int64_t i = 0; i < size; ++i, keys += kKeyTile) {
        for (int lane = 0; lane < kKeyGroup; lane += kLanes) {
          hn::Store(slot.key.load(i * kKeyGroup + lane), kF32, keys + lane);
        }
      }
      float* values = memory_.values + first * padded;
      for (int64_t token = 0; token < lesser(kKeyGroup, count - first); ++token, values += padded) {
        for (int64_t i = 0; i < padded; i += kLanes) {
          hn::Store(i < size ? slot.value.load(token * size + i) : hn::Zero(kF32), kF32, values + i);
        }
      }
    }
  }

  // Turns a query's first `count` scores into weights, and rescales its sums if its peak has risen.
  void weigh(int64_t query, int64_t count) {
    float* scores = memory_.scores + query * kKeyTile;
    for (int64_t i = count; i < kKeyTile; ++i) scores[i] = -kInfinity;
    Vec peaks = hn::Load(kF32, scores);
    for (int i = kLanes; i < kKeyTile; i += kLanes) peaks = hn::Max(peaks, hn::Load(kF32, scores + i));

    float& peak = memory_.peaks[query];
    Vec total = hn::Load(kF32, memory_.totals + query * kLanes);
    if (!hn::AllFalse(kF32, hn::Gt(peaks, splat(peak)))) {
      const float risen = hn::ReduceMax(kF32, peaks);
      const Vec factor = exp_negative(splat(peak - risen));
      peak = risen;
      total = hn::Mul(total, factor);
      float* output = memory_.outputs + query * padded_;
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
    hn::Store(total, kF32, memory_.totals + query * kLanes);
  }

  void add_values(int64_t query, int64_t query_end, int64_t key, int64_t key_end) {
    if (key == key_end) return;
    multiply<F32Lines>(
        {memory_.scores + key, kKeyTile, memory_.values + key * padded_, key_end - key, memory_.outputs, padded_, true},
        query, query_end);
  }

  void store_outputs(const Tensor& out) const {
    for (int64_t query = 0; query < count_; ++query) {
      const float total = hn::ReduceSum(kF32, hn::Load(kF32, memory_.totals + query * kLanes));
      const Vec factor = splat(cache_scale(args_.layer, args_.cache.v_scale) / total);
      const Array result = Array(out, 0).from(offsets_[query]);
      for (int64_t i = 0; i < size_; i += kLanes) {
        result.store(i, hn::Mul(hn::Load(kF32, memory_.outputs + query * padded_ + i), factor));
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
  int64_t ends_[kQueryTile];     // each query's position + 1
};

inline void attend(const AttendArgs& args, AttentionTask task, int kv_head, const Tensor& out, Scratch& scratch) {
  Attention(args, task, kv_head, scratch).run(out);
}

}  // namespace quire::cpu::QUIRE_ISA
