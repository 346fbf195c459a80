#pragma once

#include <cstdint>

#include "cuda/experts/formats.cuh"
#include "cuda/sm80/ptx.cuh"

namespace quire::cuda {

// Brings a warp's own strips through shared memory to mma.sync, in steps of kPieces pieces.
template <class F, int kStrips, int kPieces>
class Feed {
 public:
  static constexpr int kPlaces = kPieces * integer::kPiecePlaces;
  static constexpr int kGroups = kPlaces / kLeastGroup;  // the most in a step

  struct Stage {
    uint4 codes[kPieces][kStrips * F::kPieceVectors];
    uint32_t scales[kGroups][kStrips * integer::kStripPairs];
    uint16_t zeros[kGroups][kStrips * integer::kStripPairs];
  };

  static __device__ int steps(const integer::Layout& layout) { return ceil_div(layout.inputs, kPlaces); }

  // `strip` is the first, counted from the expert's first. All lie in one band.
  __device__ Feed(const BandedWeights& weights, int expert, int strip)
      : shift_(weights.layout.group_shift), has_zeros_(weights.zeros != nullptr) {
    const integer::Layout& layout = weights.layout;
    const int band = strip / integer::kBandStrips;
    const int within = strip % integer::kBandStrips;
    codes_ = static_cast<const uint4*>(weights.values) + layout.codes_at(expert, band, 0, within) + lane();

    // The first lanes each copy 16 bytes of a step's scales, and the next ones 16 of its zero points.
    constexpr int kScaleLanes = sizeof(Stage::scales) / 16;
    const bool zeros = lane() >= kScaleLanes;
    const int number = zeros ? lane() - kScaleLanes : lane();
    const int group = zeros ? number / kStrips : number / (2 * kStrips);
    const int64_t pair = layout.pairs_at(expert, band, group, within);
    copies_terms_ = F::kScaled && group < max(1, kPlaces >> shift_) && (!zeros || has_zeros_);
    terms_ = zeros ? reinterpret_cast<const uint4*>(weights.zeros + pair) + number % kStrips
                   : reinterpret_cast<const uint4*>(weights.scales + pair) + number % (2 * kStrips);
    group_vectors_ = integer::kBandPairs / (zeros ? 8 : 4);
  }

  // Starts the copies. The warp must meet after they have landed.
  __device__ void fetch(int step, Stage& to) const {
    constexpr int kBandVectors = integer::kBandStrips * F::kPieceVectors;
    const uint4* from = codes_ + static_cast<uint32_t>(step * kPieces * kBandVectors);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int i = 0; i < kStrips * F::kPieceVectors; i += kWarp) {
        sm80::copy_async(shared_address(&to.codes[piece][i + lane()]), from + (piece * kBandVectors + i), true);
      }
    }
    if (copies_terms_) {
      sm80::copy_async(shared_address(to.scales) + 16 * lane(),
                       terms_ + static_cast<uint32_t>((step * kPlaces >> shift_) * group_vectors_), true);
    }
  }

  // `inputs(octet, run)` gives what `load_matrices` makes of an octet's 32 places from 32 * `run` on.
  template <int kOctets>
  __device__ void multiply(const Stage& from, float (&sums)[kStrips][kOctets][4], auto inputs) const {
    if (F::kInteger && kPlaces > 1 << shift_) return add_step<Scaling::runs>(from, sums, inputs);
    if constexpr (F::kInteger && kOctets <= 2) {
      float parts[kStrips][kOctets][4] = {};
      add_step<Scaling::none>(from, parts, inputs);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const float2 scales = unpack_pair(from.scales[0][pair_of(strip)], F::kType);
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) {
          sums[strip][i / 4][i % 4] += parts[strip][i / 4][i % 4] * (i % 4 < 2 ? scales.x : scales.y);
        }
      }
    } else {
      add_step<Scaling::step>(from, sums, inputs);
    }
  }

 private:
  // How often the operands take new scales. With few picks, it is quicker to scale a step's sums than its weights.
  enum class Scaling : uint8_t { runs, step, none };

  static __device__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }
  static __device__ int pair_of(int strip) { return strip * integer::kStripPairs + lane() / 4; }

  template <Scaling kScaling, int kOctets>
  __device__ void add_step(const Stage& from, float (&sums)[kStrips][kOctets][4], auto inputs) const {
    typename F::Unpacker unpackers[kStrips];
    typename F::Piece pieces[kStrips];
#pragma unroll
    for (int run = 0; run < kGroups; ++run) {
      uint4 operands[kStrips][2];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if (kScaling == Scaling::runs || run == 0) {
          const int group = run * kLeastGroup >> shift_;
          unpackers[strip] =
              F::unpacker(from.scales[group][pair_of(strip)], from.zeros[group][pair_of(strip)], has_zeros_);
        }
        if (run % 2 == 0) pieces[strip] = F::Piece::load(&from.codes[run / 2][strip * F::kPieceVectors + lane()]);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (kScaling == Scaling::none) {
            operands[strip][i] = unpackers[strip].differences(pieces[strip], run % 2 * 2 + i);
          } else {
            operands[strip][i] = unpackers[strip].operand(pieces[strip], run % 2 * 2 + i);
          }
        }
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint4 in = inputs(octet, run);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          sm80::mma<F::kType>(sums[i % kStrips][octet], operands[i % kStrips][i / kStrips],
                              i < kStrips ? uint2{in.x, in.y} : uint2{in.z, in.w});
        }
      }
    }
  }

  const uint4* codes_;
  const uint4* terms_;
  int group_vectors_;  // from one group's terms to the next one's
  int shift_;
  bool has_zeros_;
  bool copies_terms_;
};

}  // namespace quire::cuda
