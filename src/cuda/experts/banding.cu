#include "cuda/common/device.cuh"
#include "cuda/experts/banding.h"
#include "cuda/sm80/gemm_ptx.cuh"
#include "cuda/sm80/widening_gemm.h"

namespace quire::cuda {
namespace {

using integer::kBandPairs;
using integer::kBandRows;

// Among all experts' outputs; -1 for padding.
__device__ int64_t source_of(const integer::Layout& layout, int expert, int row) {
  return row < layout.outputs ? int64_t{expert} * layout.outputs + layout.output_of(row) : -1;
}

// A thread for each pair. The grid is (bands, experts).
__global__ void band_scales_kernel(Banding args) {
  const integer::Layout& layout = args.layout;
  const int expert = static_cast<int>(blockIdx.y);
  const int first_row = static_cast<int>(blockIdx.x * kBandRows + 2 * threadIdx.x);
  const auto block_scale = [&](int i, int group) {
    const int64_t source = source_of(layout, expert, first_row + i);
    if (source < 0 || !args.block_scales) return 1.0F;
    return args.block_scales[source / sm80::kStripRows * layout.groups + group];
  };
  float largest[2] = {};
  for (int i = 0; i < 2; ++i) {
    for (int group = 0; group < layout.groups; ++group) largest[i] = fmaxf(largest[i], fabsf(block_scale(i, group)));
    const int64_t source = source_of(layout, expert, first_row + i);
    args.banded_row_scales[int64_t{expert} * layout.bands * kBandRows + first_row + i] =
        source < 0 ? 0 : args.row_scales[source] * largest[i];
  }
  const float unit = args.type == DType::f16 ? sm80::kWidenedUnit<DType::f16> : sm80::kWidenedUnit<DType::bf16>;
  for (int group = 0; group < layout.groups; ++group) {
    const auto share = [&](int i) { return largest[i] > 0 ? unit * (block_scale(i, group) / largest[i]) : 0; };
    args.banded_scales[layout.pairs_at(expert, blockIdx.x, group) + threadIdx.x] =
        pack_pair(share(0), share(1), args.type);
  }
}

// A warp for each strip of a piece. The grid is (pieces, bands, experts).
__global__ void band_values_kernel(Banding args) {
  const integer::Layout& layout = args.layout;
  const int expert = static_cast<int>(blockIdx.z);
  const int strip = static_cast<int>(threadIdx.x / kWarp);
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const auto register_bits = [&](int number) -> uint32_t {
    const integer::Position position = integer::position_of(16, lane, number, 0);
    const int row = static_cast<int>(blockIdx.y) * kBandRows + strip * integer::kStripRows + position.row;
    const int input = static_cast<int>(blockIdx.x) * integer::kPiecePlaces + position.place;
    const int64_t source = source_of(layout, expert, row);
    if (source < 0 || input >= layout.inputs) return 0;
    const int64_t index = (source * layout.inputs + input) / 2;
    if (layout.bits == 16) return static_cast<const uint32_t*>(args.values)[index];
    const uint32_t codes = static_cast<const uint16_t*>(args.values)[index];
    if ((codes & 0x7f) == 0x7f || (codes & 0x7f00) == 0x7f00) {
      args.banded_row_scales[int64_t{expert} * layout.bands * kBandRows + row] = __uint_as_float(0x7fc00000U);
    }
    return codes;
  };
  const auto word = [&](int i) {
    return layout.bits == 16 ? register_bits(i) : register_bits(2 * i) | register_bits(2 * i + 1) << 16;
  };
  uint4* to = static_cast<uint4*>(args.banded_values) + layout.codes_at(expert, blockIdx.y, blockIdx.x, strip);
  for (int i = 0; i < layout.bits / 4; ++i) {
    to[i * kWarp + lane] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
  }
}

}  // namespace

void launch(const Banding& args, cudaStream_t stream) {
  const integer::Layout& layout = args.layout;
  if (args.row_scales) {
    run("laying out the experts' scales", band_scales_kernel, {dim3(layout.bands, layout.experts), kBandPairs}, stream,
        args);
  }
  run("laying out the experts' weights", band_values_kernel,
      {dim3(layout.pieces, layout.bands, layout.experts), int64_t{integer::kBandStrips} * kWarp}, stream, args);
}

}  // namespace quire::cuda
