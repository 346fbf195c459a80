#include "cuda/common/device.cuh"
#include "cuda/integer/repack.h"

namespace quire::cuda::integer {
namespace {

// One row of the layout, read as IntegerMatrix reads it on the host. A row of padding is all zeros.
class StoredRow {
 public:
  __device__ StoredRow(const Repack& repack, int expert, int row)
      : stored_(repack.stored), bits_(repack.layout.bits), real_(row < repack.layout.outputs) {
    const int64_t output = int64_t{expert} * repack.layout.outputs + (real_ ? repack.layout.output_of(row) : 0);
    int low = 0;
    for (int high = repack.part_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (repack.parts[middle].first_output <= output ? low : high) = middle;
    }
    part_ = repack.parts[low];
    output_ = static_cast<int>(output - part_.first_output);
  }

  __device__ uint32_t code(int input) const {
    if (!real_) return 0;
    if (part_.packing == Packing::awq) return field(word(part_.codes, input, word_of(output_)), awq_place());
    if (!by_rows()) return field(word(part_.codes, word_of(input), output_), input);
    return field(word(part_.codes, output_, word_of(input)), input) ^ (part_.packing == Packing::bytes ? middle() : 0);
  }

  __device__ uint32_t zero(int group) const {
    if (!real_ || part_.zeros.cols == 0) return middle();
    if (by_rows()) return field(word(part_.zeros, word_of(output_), group), output_);
    const uint32_t zeros = word(part_.zeros, group, word_of(output_));
    if (part_.packing == Packing::gptq_v1) return field(zeros + (bits_ == 4 ? 0x11111111U : 0x01010101U), output_);
    return field(zeros, part_.packing == Packing::awq ? awq_place() : output_);
  }

  __device__ float scale(int group) const {
    if (!real_) return 0;
    const int64_t index = by_rows() ? output_ * part_.scales.cols + group : group * part_.scales.cols + output_;
    const std::byte* scales = stored_ + part_.scales.offset;
    if (part_.scale_type == DType::f32) return reinterpret_cast<const float*>(scales)[index];
    return unpack_pair(reinterpret_cast<const uint16_t*>(scales)[index], part_.scale_type).x;
  }

 private:
  __device__ bool by_rows() const { return part_.packing == Packing::rows || part_.packing == Packing::bytes; }
  __device__ uint32_t middle() const { return 1U << (bits_ - 1); }
  __device__ int awq_place() const { return (output_ & 1) * 4 + (output_ & 7) / 2; }
  __device__ int word_of(int index) const { return index * bits_ >> 5; }
  __device__ uint32_t field(uint32_t word, int index) const {
    return word >> (index * bits_ & 31) & ((1U << bits_) - 1);
  }
  __device__ uint32_t word(const StoredTensor& tensor, int row, int col) const {
    return reinterpret_cast<const uint32_t*>(stored_ + tensor.offset)[row * tensor.cols + col];
  }

  const std::byte* stored_;
  int bits_;
  bool real_;
  StoredPart part_;
  int output_;  // in the part
};

// The grid is (pieces, bands, experts), and a warp makes a strip's piece.
__global__ void __launch_bounds__(kBandStrips* kWarp) repack_codes_kernel(Repack repack) {
  const Layout& layout = repack.layout;
  const int piece = blockIdx.x;
  const int band = blockIdx.y;
  const int expert = blockIdx.z;
  const int strip = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int first_row = band * kBandRows + strip * kStripRows + lane / 4 * 2;
  const StoredRow even(repack, expert, first_row);
  const StoredRow odd(repack, expert, first_row + 1);
  auto* words = static_cast<uint32_t*>(repack.values) + 4 * (layout.codes_at(expert, band, piece, strip) + lane);
  const auto fill = [&](int bits) {
#pragma unroll 1
    for (int word = 0; word < bits; ++word) {
      uint32_t codes = 0;
#pragma unroll
      for (int field = 0; field < 32 / bits; ++field) {
        const int place = piece * kPiecePlaces + position_of(bits, lane, word, field).place;
        if (place >= layout.inputs) continue;
        const int input = repack.order ? repack.order[int64_t{expert} * layout.inputs + place] : place;
        codes |= (position_of(bits, 0, 0, field).row == 0 ? even.code(input) : odd.code(input)) << field * bits;
      }
      words[word / 4 * 4 * kWarp + word % 4] = codes;
    }
  };
  layout.bits == 4 ? fill(4) : fill(8);
}

// The grid is (groups, bands, experts), and a thread makes a pair.
__global__ void repack_groups_kernel(Repack repack) {
  const Layout& layout = repack.layout;
  const int group = min(static_cast<int>(blockIdx.x), layout.group_of(layout.inputs - 1));
  const int first_row = blockIdx.y * kBandRows + 2 * threadIdx.x;
  const StoredRow even(repack, blockIdx.z, first_row);
  const StoredRow odd(repack, blockIdx.z, first_row + 1);
  const int64_t at = layout.pairs_at(blockIdx.z, blockIdx.y, blockIdx.x) + threadIdx.x;
  repack.scales[at] = pack_pair(even.scale(group), odd.scale(group), repack.type);
  if (repack.zeros) repack.zeros[at] = even.zero(group) | odd.zero(group) << 8;
}

}  // namespace

void launch(const Repack& repack, cudaStream_t stream) {
  const Layout& layout = repack.layout;
  run("repacking codes", repack_codes_kernel,
      {dim3(layout.pieces, layout.bands, layout.experts), int64_t{kBandStrips} * kWarp}, stream, repack);
  run("repacking scales", repack_groups_kernel, {dim3(layout.groups, layout.bands, layout.experts), kBandPairs}, stream,
      repack);
}

}  // namespace quire::cuda::integer
