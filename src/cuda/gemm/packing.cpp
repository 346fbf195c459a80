#include "cuda/gemm/packing.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/math.h"
#include "cuda/gemm/choice.h"
#include "cuda/runtime.h"
#include "cuda/sm80/widening_gemm.h"
#include "cuda/sm90/block_gemm.h"

namespace quire::cuda {
namespace {

constexpr int kScaleRows = sm90::kScaleRows;
static_assert(kScaleRows == sm80::kStripRows);

constexpr int64_t kFloatBytes = sizeof(float);

DType stored_type(const LayerDesc& layer) { return layer.weights == WeightFormat::wide ? layer.dtype : DType::e4m3; }

int64_t value_bytes(const Choice& choice) {
  const LayerDesc& layer = choice.layer;
  if (kernel_of(choice) == GemmKernel::widening) return sm80::tiled_bytes(layer.outputs, layer.inputs);
  return layer.outputs * layer.inputs * size_of(stored_type(layer));
}

bool has_block_scales(const Choice& choice) {
  return choice.layer.weights == WeightFormat::fp8_block || kernel_of(choice) == GemmKernel::blocks;
}

int64_t scale_count(const Choice& choice) {
  const LayerDesc& layer = choice.layer;
  if (layer.weights == WeightFormat::wide) return 0;
  const int64_t blocks = layer.outputs / kScaleRows * ceil_div(layer.inputs, kScaleGroup);
  return layer.outputs + (has_block_scales(choice) ? blocks : 0);
}

void check_part(const LayerDesc& layer, const WeightPart& part) {
  const int64_t rows = part.values.rows;
  const int64_t scales = std::ssize(part.scales);
  QUIRE_CHECK(part.values.cols == layer.inputs && (!part.bias || part.bias.count() == rows));
  if (part.values.dtype != DType::e4m3) {
    QUIRE_CHECK(layer.weights == WeightFormat::wide || layer.weights == WeightFormat::fp8_channel);
  } else if (layer.weights == WeightFormat::fp8_block) {
    QUIRE_CHECK(scales == ceil_div(rows, kScaleGroup) * ceil_div(layer.inputs, kScaleGroup));
    if (rows % kScaleRows != 0) {
      fail("the GPU needs each block-scaled matrix to have a multiple of {} rows, but one has {}", kScaleRows, rows);
    }
  } else {
    QUIRE_CHECK(layer.weights != WeightFormat::wide && (scales == 1 || scales == rows));
  }
}

// Fills `codes` and `scales` from a wide part.
void quantize_rows(Backend& backend, const Tensor& part, const Tensor& codes, std::span<float> scales) {
  const Buffer staged = backend.allocate(part.bytes() + part.rows * kFloatBytes);
  const Tensor wide = staged.view(part.dtype, part.rows, part.cols);
  auto* row_scales = wide.slice(part.rows, 0).as<float>();
  backend.upload_as(wide, part);
  backend.quantize({.in = wide, .out = {.values = codes, .scales = row_scales, .format = {ActFormat::fp8_token}}});
  backend.download(scales.data(), row_scales, part.rows * kFloatBytes);
}

// Puts the scales of an E4M3 part that starts at `first_row` among the layer's.
void place_scales(const LayerDesc& layer, const WeightPart& part, int64_t first_row, std::span<float> scales) {
  const int64_t rows = part.values.rows;
  if (layer.weights != WeightFormat::fp8_block) {
    for (int64_t row = 0; row < rows; ++row) scales[first_row + row] = part.scales[part.scales.size() == 1 ? 0 : row];
    return;
  }
  const int64_t groups = ceil_div(layer.inputs, kScaleGroup);
  for (int64_t row = 0; row < rows; row += kScaleRows) {
    std::copy_n(&part.scales[row / kScaleGroup * groups], groups,
                &scales[layer.outputs + (first_row + row) / kScaleRows * groups]);
  }
}

void upload_scales(Backend& backend, PackedWeight& packed, std::vector<float> scales) {
  for (const float scale : scales) {
    if (!std::isfinite(scale)) fail("a weight matrix has the FP8 scale {}", scale);
  }
  if (packed.choice.input.kind == ActFormat::fp8_static) {
    for (float& scale : scales) scale *= packed.choice.input.scale;
    packed.one_scale = std::ranges::min(scales) == std::ranges::max(scales);
  }
  packed.scales = backend.uploaded(scales);
}

}  // namespace

int64_t packed_bytes(const Choice& choice) {
  return value_bytes(choice) + scale_count(choice) * kFloatBytes + choice.layer.outputs * size_of(choice.layer.dtype);
}

PackedWeight pack_weights(Backend& backend, cudaStream_t stream, const Choice& choice, WeightShard shard) {
  const LayerDesc& layer = choice.layer;
  const bool fp8 = layer.weights != WeightFormat::wide;
  const bool tiled = kernel_of(choice) == GemmKernel::widening;
  PackedWeight packed{.choice = choice, .values = backend.allocate(value_bytes(choice))};
  if (std::ranges::any_of(shard, [](const WeightPart& part) { return static_cast<bool>(part.bias); })) {
    packed.bias = backend.zeroed(layer.outputs * size_of(layer.dtype));
  }
  const Buffer staged = tiled ? backend.allocate(layer.outputs * layer.inputs) : Buffer();
  const Tensor matrix = (tiled ? staged : packed.values).view(stored_type(layer), layer.outputs, layer.inputs);

  std::vector<float> scales(scale_count(choice), 1);
  int64_t row = 0;
  for (const WeightPart& part : shard) {
    const int64_t rows = part.values.rows;
    check_part(layer, part);
    QUIRE_CHECK(row + rows <= layer.outputs);
    if (fp8 && part.values.dtype != DType::e4m3) {
      quantize_rows(backend, part.values, matrix.slice(row, rows), std::span(scales).subspan(row, rows));
    } else {
      backend.upload_as(matrix.slice(row, rows), part.values);
      if (fp8) place_scales(layer, part, row, scales);
    }
    if (part.bias) backend.upload_as(packed.bias.view(layer.dtype, layer.outputs, 1).slice(row, rows), part.bias);
    row += rows;
  }
  QUIRE_CHECK(row == layer.outputs);

  if (fp8) upload_scales(backend, packed, std::move(scales));
  if (tiled) {
    sm80::tile_weights({.outputs = static_cast<int>(layer.outputs),
                        .inputs = static_cast<int>(layer.inputs),
                        .codes = matrix.data,
                        .tiled = packed.values.data(),
                        .row_scales = packed.scales.as<float>()},
                       stream);
    check(cudaStreamSynchronize(stream), "tiling FP8 weights");  // before `staged` goes
  }
  return packed;
}

const float* block_scales(const PackedWeight& weight) {
  return has_block_scales(weight.choice) ? weight.scales.as<float>() + weight.choice.layer.outputs : nullptr;
}

}  // namespace quire::cuda
