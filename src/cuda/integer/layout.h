#pragma once

#include <bit>
#include <cstdint>

#include "backend/weights.h"
#include "base/math.h"

// How integer weights lie on the GPU: as the 16 x 16 left operands of mma.sync and wgmma, which are the same.
//
// A *row* is an output, except that a gated layer's rows are gate 0, up 0, gate 1, up 1 and so on. A *place* is an
// input's position in its matrix's order, so that the places of a group are neighbours. Rows are padded to whole bands
// and places to whole steps. Padding is finite, but a kernel must still multiply padded places by zeros.
//
//   PackedWeight  type      shape
//   values        uint4     [experts, bands, pieces, 16 strips, bits / 4, 32 lanes]
//   scales        uint32_t  [experts, bands, groups, 16 strips, 8 pairs]: two numbers of the model's type
//   zeros         uint16_t  the same: two bytes. Empty if the layer is symmetric
//   order         int32_t   [experts, inputs]: the input at each place. Empty unless the layer is reordered
//   bias          float     [experts, bands * 256 rows]. Empty if no part has one
//
// Lane 4g + t works on pair g of a strip: its rows 2g and 2g + 1, which are the operand's rows g and g + 8. So a lane's
// sums [0] and [1] belong to row 2g, and [2] and [3] to row 2g + 1: neighbouring outputs, or a gate and its up.
namespace quire::cuda::integer {

inline constexpr int kStripRows = 16;
inline constexpr int kStripPairs = kStripRows / 2;
inline constexpr int kBandStrips = 16;
inline constexpr int kBandRows = kBandStrips * kStripRows;
inline constexpr int kBandPairs = kBandRows / 2;
inline constexpr int kPiecePlaces = 64;  // a strip's piece is four operands
inline constexpr int kStepPlaces = 2 * kPiecePlaces;

// Where a code lies, from the first row of its strip and the first place of its piece.
struct Position {
  int row, place;
};

// A lane's words of a piece, taken in order, hold the 16 registers of its four operands. A word has the first codes of
// its 16 / bits registers in its low half, from the low bits up, and their second codes in its high half.
QUIRE_HOST_DEVICE constexpr Position position_of(int bits, int lane, int word, int field) {
  const int per_word = 16 / bits;
  const int number = word * per_word + field % per_word;  // of the register
  return {lane / 4 * 2 + number % 2, number / 2 * 8 + lane % 4 * 2 + field / per_word};
}

struct Layout {
  static constexpr int kWholeChannel = 30;  // a `group_shift`

  Layout() = default;
  explicit Layout(const LayerDesc& layer)
      : outputs(static_cast<int>(layer.outputs)),
        inputs(static_cast<int>(layer.inputs)),
        bits(integer_bits(layer.weights)),
        experts(layer.experts == 0 ? 1 : layer.experts),
        bands(ceil_div(outputs, kBandRows)),
        pieces(round_up(inputs, kStepPlaces) / kPiecePlaces),
        group_shift(layer.groups.size >= inputs ? kWholeChannel
                                                : std::countr_zero(static_cast<uint64_t>(layer.groups.size))),
        groups(group_of(pieces * kPiecePlaces - 1) + 1),
        gated(layer.gated) {}

  QUIRE_HOST_DEVICE int group_of(int place) const { return place >> group_shift; }
  QUIRE_HOST_DEVICE int output_of(int row) const { return gated ? row % 2 * (outputs / 2) + row / 2 : row; }

  // In a strip's piece.
  QUIRE_HOST_DEVICE int piece_vectors() const { return 8 * bits; }

  // The index in `values` of lane 0's first vector. With 8 bits, its second is 32 further on.
  QUIRE_HOST_DEVICE int64_t codes_at(int expert, int band, int piece, int strip = 0) const {
    return (((int64_t{expert} * bands + band) * pieces + piece) * kBandStrips + strip) * piece_vectors();
  }

  // The index in `scales` and `zeros` of a strip's first pair.
  QUIRE_HOST_DEVICE int64_t pairs_at(int expert, int band, int group, int strip = 0) const {
    return (((int64_t{expert} * bands + band) * groups + group) * kBandStrips + strip) * kStripPairs;
  }

  int outputs = 0;
  int inputs = 0;
  int bits = 0;
  int experts = 0;  // 1 in a plain layer
  int bands = 0;    // this and what follows are of one expert, with the padding
  int pieces = 0;
  int group_shift = 0;
  int groups = 0;
  bool gated = false;
};

}  // namespace quire::cuda::integer
