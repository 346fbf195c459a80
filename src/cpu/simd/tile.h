#pragma once

#include "cpu/simd/vector.h"

// The register tile under every matrix product. Each sum has one lane to itself and takes its terms in order, so the
// way that a product is cut into tiles never changes a result.
namespace quire::cpu::QUIRE_ISA {

inline constexpr int kTileVecs = HWY_ARCH_X86 && kLanes < 16 ? 2 : 4;  // for 16 or 32 registers
// A lone row takes a wider tile, so that enough sums are in flight to keep up with memory.
inline constexpr int kLoneRowVecs = HWY_MIN(8, kPanel / kLanes);

// Each layout of the right-hand matrix is read a line at a time. A line holds kBytes for each column, and meets kDepth
// 32-bit words of a left-hand row; `load` gives the columns' partners for one of these words.
struct F32Lines {
  static constexpr int64_t kBytes = 4;
  static constexpr int64_t kDepth = 1;
  static HWY_INLINE Vec load(const std::byte* line, int /*word*/) { return load_bits(kF32, line); }
  static HWY_INLINE Vec mul_add(Vec left, Vec right, Vec sum) { return hn::MulAdd(left, right, sum); }
};

struct F16Lines : F32Lines {
  using Widened = F32Lines;
  static constexpr int64_t kBytes = 2;
  static HWY_INLINE Vec load(const std::byte* line, int /*word*/) { return widen_f16(load_bits(kU16, line)); }
};

struct Bf16Lines : F32Lines {
  using Widened = F32Lines;
  static constexpr int64_t kDepth = 2;
  static HWY_INLINE Vec load(const std::byte* line, int word) {
    const auto pairs = load_bits(kU32, line);
    return hn::BitCast(kF32, word == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(kU32, 0xffff0000U)));
  }
};

struct E4m3Lines : Bf16Lines {
  static constexpr int64_t kBytes = 2;
  static HWY_INLINE Vec load(const std::byte* line, int word) {
    const auto pairs = load_bits(kU16, line);
    return widen_e4m3(word == 0 ? hn::ShiftLeft<8>(pairs) : pairs);
  }
};

struct E5m2Lines : E4m3Lines {
  static HWY_INLINE Vec load(const std::byte* line, int word) {
    const auto pairs = load_bits(kU16, line);
    return widen_f16(word == 0 ? hn::ShiftLeft<8>(pairs) : hn::And(pairs, hn::Set(kU16, 0xff00)));
  }
};

#ifdef __AVX512BF16__
inline constexpr bool kBf16Dot = true;

// Here a word, and a lane, is a pair of bfloat16.
struct Bf16DotLines : F32Lines {
  static HWY_INLINE Vec mul_add(Vec left, Vec right, Vec sum) {
    return Vec{_mm512_dpbf16_ps(sum.raw, reinterpret_cast<__m512bh>(left.raw), reinterpret_cast<__m512bh>(right.raw))};
  }
};

struct E4m3DotLines : Bf16DotLines {
  using Widened = Bf16DotLines;
  static constexpr int64_t kBytes = 2;
  static HWY_INLINE Vec load(const std::byte* line, int /*word*/) {
    // By a code's low five bits: the subnormals, and the NaN last.
    alignas(64) static constexpr int16_t kSpecial[32] = {
        0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60, 0, 0, 0, 0, 0, 0, 0, 0,
        0, 0,      0,      0,      0,      0,      0,      0,      0, 0, 0, 0, 0, 0, 0, 0x7fc0};
    const hn::Repartition<int16_t, Floats> tag;
    const auto code = hn::PromoteTo(tag, load_bits(hn::Rebind<int8_t, decltype(tag)>(), line));
    const auto magnitude = hn::And(code, hn::Set(tag, 0x7f));
    const auto normal = hn::Add(hn::ShiftLeft<4>(magnitude), hn::Set(tag, 120 << 7));
    const __mmask32 special = _mm512_cmpge_epu16_mask(hn::Sub(magnitude, hn::Set(tag, 8)).raw, hn::Set(tag, 119).raw);
    const decltype(code) bits{
        _mm512_mask_permutexvar_epi16(normal.raw, special, code.raw, hn::Load(tag, kSpecial).raw)};
    return hn::BitCast(kF32, hn::OrAnd(bits, code, hn::SignBit(tag)));
  }
};
#else
inline constexpr bool kBf16Dot = false;
#endif

// Calls `use` with the layout of a panel of `type`. With `dot`, the left-hand rows are bfloat16 and not float32.
template <class Use>
HWY_INLINE void with_lines(DType type, [[maybe_unused]] bool dot, Use use) {
#ifdef __AVX512BF16__
  if (dot) return type == DType::bf16 ? use(Bf16DotLines()) : use(E4m3DotLines());
#endif
  switch (type) {
    case DType::bf16: return use(Bf16Lines());
    case DType::f16: return use(F16Lines());
    case DType::e4m3: return use(E4m3Lines());
    case DType::e5m2: return use(E5m2Lines());
    default: return use(F32Lines());
  }
}

// sums = left right, or sums += left right. `right` and `sums` have `cols` columns, a multiple of kPanel.
struct Operands {
  const void* left;
  int64_t left_stride;  // in words
  const void* right;
  int64_t lines;
  float* sums;
  int64_t cols;
  bool add;
  // What is prefetched meanwhile. It moves on by `ahead_step` bytes for each line of kPanel columns that a tile takes.
  const std::byte* ahead = static_cast<const std::byte*>(right);
  int64_t ahead_step = 0;

  // Spreads the fetching of `bytes` evenly over the product of `rows` rows, so that memory is never idle.
  HWY_INLINE void prefetch(const std::byte* from, int64_t bytes, int64_t rows) {
    ahead = from;
    ahead_step = divide_up(bytes, divide_up(rows, kTileRows) * lines * (cols / kPanel));
  }
};

template <class Lines, int kRows, int kVecs>
HWY_NOINLINE void multiply_tile(Operands& operands, int64_t row, int64_t col) {
  constexpr int64_t kVecBytes = kLanes * Lines::kBytes;
  const int64_t cols = operands.cols;
  const int64_t stride = operands.left_stride;
  const auto* left = static_cast<const float*>(operands.left) + row * stride;
  const auto* right = static_cast<const std::byte*>(operands.right) + col * Lines::kBytes;
  float* out = operands.sums + row * cols + col;
  const std::byte* ahead = operands.ahead;
  const int64_t ahead_step = divide_up(operands.ahead_step * kVecs * kLanes, kPanel);

  Vec sums[kRows][kVecs];
#pragma GCC unroll 8
  for (int64_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVecs; ++v) {
      sums[r][v] = operands.add ? hn::LoadU(kF32, out + r * cols + v * kLanes) : hn::Zero(kF32);
    }
  }
  for (int64_t line = operands.lines; line > 0; --line, left += Lines::kDepth, right += cols * Lines::kBytes) {
#pragma GCC unroll 8
    for (int64_t byte = 0; byte < kVecs * kVecBytes; byte += 64) __builtin_prefetch(ahead + byte);
    ahead += ahead_step;
#pragma GCC unroll 8
    for (int word = 0; word < Lines::kDepth; ++word) {
      Vec columns[kVecs];
#pragma GCC unroll 8
      for (int v = 0; v < kVecs; ++v) columns[v] = Lines::load(right + v * kVecBytes, word);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        float bits;
        std::memcpy(&bits, left + r * stride + word, sizeof bits);
#pragma GCC unroll 8
        for (int v = 0; v < kVecs; ++v) sums[r][v] = Lines::mul_add(splat(bits), columns[v], sums[r][v]);
      }
    }
  }
  operands.ahead = ahead;
#pragma GCC unroll 8
  for (int64_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVecs; ++v) hn::StoreU(sums[r][v], kF32, out + r * cols + v * kLanes);
  }
}

// Up to kTileRows rows, from `row` up to `end`.
template <class Lines, int kRows = kTileRows>
void multiply_rows(Operands& operands, int64_t row, int64_t end) {
  if constexpr (kRows > 1) {
    if (end - row < kRows) return multiply_rows<Lines, kRows - 1>(operands, row, end);
  }
  constexpr int kVecs = kRows == 1 ? kLoneRowVecs : kTileVecs;
  for (int64_t col = 0; col < operands.cols; col += int64_t{kVecs} * kLanes) {
    multiply_tile<Lines, kRows, kVecs>(operands, row, col);
  }
}

// Decodes a panel's lines once, for many tiles of rows to share.
template <class Lines>
void widen_lines(const std::byte* from, int64_t lines, float* to) {
  for (int64_t line = 0; line < lines; ++line, from += kPanel * Lines::kBytes) {
#pragma GCC unroll 8
    for (int word = 0; word < Lines::kDepth; ++word, to += kPanel) {
      for (int col = 0; col < kPanel; col += kLanes) {
        hn::Store(Lines::load(from + col * Lines::kBytes, word), kF32, to + col);
      }
    }
  }
}

// The rows from `row` up to `end` times lines of a panel, which may be decoded into `room`. Meanwhile it prefetches as
// many lines from `next`. It calls `done` with each tile's rows, while their sums are in the nearest cache.
template <class Lines, class Done>
HWY_INLINE void multiply(Operands operands, int64_t row, int64_t end, const std::byte* next, float* room, Done done) {
  const int64_t bytes = operands.lines * kPanel * Lines::kBytes;
  auto* multiply_some = multiply_rows<Lines>;
  if constexpr (requires { typename Lines::Widened; }) {
    if (end - row > int64_t{2} * kTileRows) {
      widen_lines<Lines>(static_cast<const std::byte*>(operands.right), operands.lines, room);
      operands.right = room;
      operands.lines *= Lines::kDepth;
      multiply_some = multiply_rows<typename Lines::Widened>;
    }
  }
  operands.prefetch(next, bytes, end - row);
  while (row < end) {
    // The last two tiles share their rows evenly, since a thin one has too few sums in flight.
    const int64_t left = end - row;
    const int64_t rows = left <= kTileRows ? left : lesser(kTileRows, divide_up(left, 2));
    multiply_some(operands, row, row + rows);
    done(row, row + rows);
    row += rows;
  }
}

}  // namespace quire::cpu::QUIRE_ISA
