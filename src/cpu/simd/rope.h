#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/rows.h"

// Rotating queries and keys, and writing the paged cache.
namespace quire::cpu::QUIRE_ISA {

// Channels (i, i + distance) become their (sum, difference), in each run of 2 * distance.
inline void butterflies(float* head, int64_t size, int64_t distance) {
  if (2 * distance <= kLanes) {
    const auto lanes = hn::Iota(kU32, 0);
    const auto bit = hn::Set(kU32, static_cast<uint32_t>(distance));
    const auto partners = hn::IndicesFromVec(kF32, hn::Xor(lanes, bit));
    const auto second = hn::RebindMask(kF32, hn::TestBit(lanes, bit));
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec own = hn::LoadU(kF32, head + i);
      hn::StoreU(hn::Add(hn::TableLookupLanes(own, partners), hn::IfThenElse(second, hn::Neg(own), own)), kF32,
                 head + i);
    }
    return;
  }
  for (int64_t first = 0; first < size; first += 2 * distance) {
    const Array low(head + first);
    const Array high = low.from(distance);
    for (int64_t i = 0; i < distance; i += kLanes) {
      const Vec x = low.load(i, distance);
      const Vec y = high.load(i, distance);
      low.store(i, distance, hn::Add(x, y));
      high.store(i, distance, hn::Sub(x, y));
    }
  }
}

HWY_INLINE void store_divided(Array in, float divisor, Array out, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = in.load(i);
    out.store(i, divisor == 1 ? value : hn::Div(value, splat(divisor)));
  }
}

// The Hadamard transform of RopeStoreArgs::mix.
inline void mix(float* head, int64_t size) {
  const int64_t half = size / 2;
  const int64_t run = half & -half;
  for (int64_t distance = 1; distance < run; distance *= 2) butterflies(head, size, distance);
  butterflies(head, size, half);
  store_divided(Array(head), __builtin_sqrtf(static_cast<float>(2 * run)), Array(head), size);
}

inline void rope_store(const RopeStoreArgs& args, int64_t token) {
  const AttentionDesc& layer = args.layer;
  const int64_t size = layer.head_size;
  const int64_t turning = args.rotated != 0 ? args.rotated : size;
  const int64_t half = turning / 2;
  float cosines[kMaxHeadSize / 2];
  float sines[kMaxHeadSize / 2];
  for (int64_t i = 0; i < half; ++i) {
    const float angle = static_cast<float>(args.batch.positions[token]) * args.frequencies[i];
    cosines[i] = __builtin_cosf(angle);
    sines[i] = __builtin_sinf(angle);
  }

  const auto rotate = [&](Array in, const float* norm, float gain, const float* offsets, float scale, Array out) {
    float head[kMaxHeadSize];
    const Array rotated(head);
    if (norm) {
      rms_norm(in, norm, args.eps, rotated, size);
      in = rotated;
    }
    for (int64_t i = 0; i < half; i += kLanes) {
      const Vec x = in.load(i, half);
      const Vec y = in.load(half + i, turning);
      const Vec cosine = hn::Mul(Array(cosines).load(i, half), splat(gain));
      const Vec sine = hn::Mul(Array(sines).load(i, half), splat(gain));
      rotated.store(i, half, hn::NegMulAdd(y, sine, hn::Mul(x, cosine)));
      rotated.store(half + i, turning, hn::MulAdd(x, sine, hn::Mul(y, cosine)));
    }
    for (int64_t i = turning; i < size; i += kLanes) rotated.store(i, size, in.load(i, size));
    if (offsets) {
      for (int64_t i = 0; i < size; i += kLanes) rotated.store(i, hn::Sub(rotated.load(i), Array(offsets).load(i)));
    }
    if (args.mix) mix(head, size);
    store_divided(rotated, scale, out, size);
  };

  const Array qkv(args.qkv, token);
  const float q_scale = scale_for(args.q.dtype, args.cache.q_scale);
  const float q_gain = args.rotated != 0 ? args.q_gain : 1;
  for (int head = 0; head < layer.heads; ++head) {
    rotate(qkv.from(head * size), args.q_norm, q_gain, nullptr, q_scale, Array(args.q, token).from(head * size));
  }

  const int64_t number = args.batch.slots[token];
  if (number < 0) return;
  const DType type = layer.cache_dtype;
  const Array pages(args.cache.pages, type);
  for (int head = 0; head < layer.kv_heads; ++head) {
    const Slot slot = find_slot(layer, pages, number / layer.block_tokens, number % layer.block_tokens, head);
    const Array key = qkv.from((layer.heads + head) * size);
    const float* offsets = args.key_offsets ? args.key_offsets + head * size : nullptr;
    float room[kMaxHeadSize];
    const Array stored(room, type);
    rotate(key, args.k_norm, 1, offsets, scale_for(type, args.cache.k_scale), stored);
    const int64_t bytes = size * stored.element_bytes();
    column_bytes(type) == 4 ? store_key<4>(slot, stored.data(), bytes) : store_key<2>(slot, stored.data(), bytes);
    store_divided(key.from(layer.kv_heads * size), scale_for(type, args.cache.v_scale), slot.value, size);
  }
}

}  // namespace quire::cpu::QUIRE_ISA
