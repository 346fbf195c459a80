#include "cuda/int8/packing.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/math.h"
#include "cuda/int8/product.h"
#include "cuda/int8/repack.h"
#include "cuda/runtime.h"

namespace quire::cuda {
namespace {

constexpr int64_t kWordBytes = 4;

int64_t count_groups(const LayerDesc& layer) { return ceil_div(layer.inputs, layer.groups.size); }

Buffer upload_order(Backend& backend, const LayerDesc& layer, const IntegerMatrix& matrix) {
  std::vector<int32_t> order(layer.inputs);
  for (int64_t place = 0; place < layer.inputs; ++place) order[place] = static_cast<int32_t>(matrix.input_at(place));
  return backend.uploaded(order);
}

// `entry(matrix, output, group)` for all, as [groups, outputs].
template <class Entry>
Buffer upload_groups(Backend& backend, const LayerDesc& layer, WeightShard shard, Entry entry) {
  std::vector<decltype(entry(IntegerMatrix(), 0, 0))> table;
  table.reserve(count_groups(layer) * layer.outputs);
  for (int64_t group = 0; group < count_groups(layer); ++group) {
    for (const WeightPart& part : shard) {
      for (int64_t output = 0; output < part.outputs(); ++output) table.push_back(entry(part.integers, output, group));
    }
  }
  return backend.uploaded(table);
}

Buffer upload_scales(Backend& backend, const LayerDesc& layer, WeightShard shard) {
  const auto scale = [](const IntegerMatrix& matrix, int64_t output, int64_t group) {
    return matrix.scale(output, group);
  };
  const auto with_zero = [](const IntegerMatrix& matrix, int64_t output, int64_t group) {
    return Int8Group{matrix.scale(output, group), matrix.zero(output, group) - matrix.middle()};
  };
  return is_int8_grouped(layer) ? upload_groups(backend, layer, shard, with_zero)
                                : upload_groups(backend, layer, shard, scale);
}

}  // namespace

int int8_depth(const LayerDesc& layer) { return static_cast<int>(round_up(layer.inputs, kInt8Step)); }

bool is_int8_grouped(const LayerDesc& layer) { return layer.groups.zeros || count_groups(layer) > 1; }

int64_t int8_packed_bytes(const LayerDesc& layer) {
  const int64_t scale_bytes = is_int8_grouped(layer) ? count_groups(layer) * int64_t{sizeof(Int8Group)} : kWordBytes;
  return layer.outputs * (int8_depth(layer) + scale_bytes + kWordBytes) +
         (layer.groups.reordered ? layer.inputs * kWordBytes : 0);
}

PackedWeight pack_int8(Backend& backend, cudaStream_t stream, const Choice& choice, WeightShard shard) {
  const LayerDesc& layer = choice.layer;
  const int depth = int8_depth(layer);
  PackedWeight packed{.choice = choice,
                      .values = backend.allocate(layer.outputs * depth),
                      .zeros = backend.allocate(layer.outputs * kWordBytes)};
  if (layer.groups.reordered) packed.order = upload_order(backend, layer, shard.front().integers);
  if (std::ranges::any_of(shard, [](const WeightPart& part) { return static_cast<bool>(part.bias); })) {
    packed.bias = backend.zeroed(layer.outputs * size_of(layer.dtype));
  }

  const Buffer staged = backend.allocate(std::ranges::max(shard, {}, &WeightPart::outputs).outputs() * layer.inputs);
  int64_t row = 0;
  for (const WeightPart& part : shard) {
    const IntegerMatrix& matrix = part.integers;
    QUIRE_CHECK(matrix.bits == 8 && matrix.packing != Packing::awq);
    QUIRE_CHECK(matrix.codes.bytes() == matrix.outputs * layer.inputs && row + matrix.outputs <= layer.outputs);
    backend.upload(staged.data(), matrix.codes.data, matrix.codes.bytes());
    launch(Int8Repack{.packing = matrix.packing,
                      .outputs = static_cast<int>(matrix.outputs),
                      .inputs = static_cast<int>(layer.inputs),
                      .stored = staged.as<uint8_t>(),
                      .order = packed.order.as<int32_t>(),
                      .depth = depth,
                      .rows = packed.values.as<int8_t>() + row * depth,
                      .row_sums = packed.zeros.as<int32_t>() + row},
           stream);
    if (part.bias) {
      backend.upload_as(packed.bias.view(layer.dtype, layer.outputs, 1).slice(row, matrix.outputs), part.bias);
    }
    row += matrix.outputs;
  }
  QUIRE_CHECK(row == layer.outputs);
  packed.scales = upload_scales(backend, layer, shard);
  check(cudaStreamSynchronize(stream), "repacking INT8 weights");  // before `staged` goes
  return packed;
}

}  // namespace quire::cuda
