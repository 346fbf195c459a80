#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "base/tensor.h"

// Integer weights, as checkpoints store them: real = (code - zero point) * scale. Codes and zero points are unsigned,
// and the zero point of a symmetric matrix is the middle code, 8 or 128.
namespace quire {

// Which weights of an output share a scale and a zero point.
struct Groups {
  int64_t size = 0;        // in inputs. The last group may be cut short; one of a whole channel has all the inputs
  bool zeros = false;      // not symmetric
  bool reordered = false;  // a group's inputs are not neighbours
  DType scale_type = DType::f32;
};

// How a product rounds its own input to INT8: q = clamp(round(x / scale) + zero, -128, 127), which stands for
// (q - zero) * scale.
struct Int8Input {
  enum Kind : uint8_t {
    none,
    fixed,        // with the scale and zero below
    token,        // scale = max(largest |x| of the row, kMinAmax) / 127, and zero = 0
    token_range,  // scale = max(high - low, kMinAmax) / 255 over the row and 0, and zero = round(-128 - low / scale)
  };
  Kind kind = none;
  float scale = 1;
  int zero = 0;
};

// The layout of a matrix with N outputs, K inputs and G groups. A 32-bit word holds P codes, from its low bits up.
enum class Packing : uint8_t {
  gptq,     // codes [K / P, N], zero points [G, N / P], scales [G, N]
  gptq_v1,  // the same, but each word of zero points is less by a word of ones
  awq,      // codes [K, N / 8], zero points [G, N / 8], scales [G, N]; a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7
  rows,     // codes [N, K / P], zero points [N / P, G], scales [N, G]
  bytes,    // as `rows`, but each byte is its code less 128, signed
};

// Views of the stored tensors, so that a device can take them as they are and repack them itself. They are in host
// memory, and need not be aligned.
struct IntegerMatrix {
  Packing packing = Packing::rows;
  int bits = 0;
  int64_t outputs = 0;
  Tensor codes;
  Tensor zeros;  // empty if symmetric
  Tensor scales;
  std::span<const int32_t> order;  // the inputs, group by group; empty if that is their own order

  explicit operator bool() const { return bits != 0; }
  int middle() const { return 1 << (bits - 1); }
  bool by_rows() const { return packing == Packing::rows || packing == Packing::bytes; }

  int code(int64_t output, int64_t input) const {
    if (packing == Packing::awq) return field(word(codes, input, word_of(output)), awq_place(output));
    if (!by_rows()) return field(word(codes, word_of(input), output), input);
    return field(word(codes, output, word_of(input)), input) ^ (packing == Packing::bytes ? middle() : 0);
  }

  int zero(int64_t output, int64_t group) const {
    if (!zeros) return middle();
    if (by_rows()) return field(word(zeros, word_of(output), group), output);
    const uint32_t stored = word(zeros, group, word_of(output));
    // The sum carries, which gives back what a zero point of 0 borrowed from its neighbour.
    if (packing == Packing::gptq_v1) return field(stored + ones(), output);
    return field(stored, packing == Packing::awq ? awq_place(output) : output);
  }

  float scale(int64_t output, int64_t group) const {
    const int64_t index = by_rows() ? output * scales.cols + group : group * scales.cols + output;
    float value = 0;
    to_floats(scales.as<std::byte>() + index * size_of(scales.dtype), scales.dtype, {&value, 1});
    return value;
  }

  // The input at a place in `order`.
  int64_t input_at(int64_t place) const { return order.empty() ? place : order[place]; }

  // A word with 1 for each code.
  uint32_t ones() const { return bits == 4 ? 0x11111111U : 0x01010101U; }

  static uint32_t word(const Tensor& words, int64_t row, int64_t col) {
    uint32_t value = 0;
    std::memcpy(&value, words.as<std::byte>() + (row * words.cols + col) * sizeof value, sizeof value);
    return value;
  }

 private:
  static int64_t awq_place(int64_t output) { return (output & 1) * 4 + (output & 7) / 2; }
  int64_t word_of(int64_t index) const { return index * bits >> 5; }
  int field(uint32_t word, int64_t index) const {
    return static_cast<int>(word >> (index * bits & 31)) & ((1 << bits) - 1);
  }
};

}  // namespace quire
