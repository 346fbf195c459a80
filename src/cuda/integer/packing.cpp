#include "cuda/integer/packing.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "backend/integer_scheme.h"
#include "base/error.h"
#include "cuda/integer/layout.h"
#include "cuda/integer/repack.h"
#include "cuda/integer/stager.h"

namespace quire::cuda::integer {
namespace {

struct Sizes {
  explicit Sizes(const LayerDesc& layer) {
    const Layout layout(layer);
    const int64_t pairs = layout.pairs_at(layout.experts, 0, 0);
    values = 16 * layout.codes_at(layout.experts, 0, 0);
    scales = 4 * pairs;
    zeros = layer.groups.zeros ? 2 * pairs : 0;
    order = layer.groups.reordered ? 4 * layer.inputs * layout.experts : 0;
  }

  int64_t values, scales, zeros, order;  // bytes
};

std::vector<StoredPart> list_parts(const LayerDesc& layer, WeightShard shard, Manifest& manifest) {
  const auto add = [&](const Tensor& tensor) {
    return tensor ? StoredTensor{manifest.add(tensor.data, tensor.bytes()), tensor.cols} : StoredTensor{};
  };
  std::vector<StoredPart> parts;
  int64_t first = 0;
  for (const WeightPart& part : shard) {
    const IntegerMatrix& matrix = part.integers;
    QUIRE_CHECK(matrix.bits == integer_bits(layer.weights) && first % layer.outputs + matrix.outputs <= layer.outputs);
    QUIRE_CHECK(layer.groups.zeros || !matrix.zeros);
    QUIRE_CHECK(matrix.order.empty() || (layer.groups.reordered && std::ssize(matrix.order) == layer.inputs));
    QUIRE_CHECK(!part.bias || part.bias.count() == matrix.outputs);
    parts.push_back(
        {first, matrix.packing, matrix.scales.dtype, add(matrix.codes), add(matrix.zeros), add(matrix.scales)});
    first += matrix.outputs;
  }
  QUIRE_CHECK(first == layer.outputs * std::max(layer.experts, 1));
  return parts;
}

// An expert's order is that of its first part.
std::vector<int32_t> list_orders(const LayerDesc& layer, WeightShard shard) {
  std::vector<int32_t> orders;
  int64_t first = 0;
  for (const WeightPart& part : shard) {
    if (first % layer.outputs == 0) {
      orders.resize(orders.size() + layer.inputs);
      const std::span own = std::span(orders).last(layer.inputs);
      if (part.integers.order.empty()) std::iota(own.begin(), own.end(), 0);
      std::ranges::copy(part.integers.order, own.begin());
    }
    first += part.outputs();
  }
  return orders;
}

std::vector<float> list_biases(const Layout& layout, WeightShard shard) {
  std::vector<float> by_output(int64_t{layout.experts} * layout.outputs);
  int64_t first = 0;
  for (const WeightPart& part : shard) {
    if (part.bias) to_floats(part.bias.data, part.bias.dtype, std::span(by_output).subspan(first, part.outputs()));
    first += part.outputs();
  }
  const int64_t rows = int64_t{layout.bands} * kBandRows;
  std::vector<float> by_row(layout.experts * rows);
  for (int64_t expert = 0; expert < layout.experts; ++expert) {
    for (int row = 0; row < layout.outputs; ++row) {
      by_row[expert * rows + row] = by_output[expert * layout.outputs + layout.output_of(row)];
    }
  }
  return by_row;
}

}  // namespace

void check_layer(const LayerDesc& layer) {
  const int bits = integer_bits(layer.weights);
  if (size_of(layer.dtype) != 2) fail("the GPU runs models in bfloat16 or float16, not in {}", layer.dtype);
  if (layer.inputs <= 0 || layer.inputs % 8 != 0) {
    fail("{}-bit weights on the GPU need a multiple of 8 inputs, not {}", bits, layer.inputs);
  }
  check_integer_scheme(layer);
  if (layer.outputs <= 0 || layer.outputs % (layer.gated ? 16 : 8) != 0) {
    fail("{}-bit weights on the GPU need a multiple of 8 outputs, not {}", bits,
         layer.gated ? layer.outputs / 2 : layer.outputs);
  }
}

int64_t packed_bytes(const LayerDesc& layer) {
  const Sizes sizes(layer);
  return sizes.values + sizes.scales + sizes.zeros + sizes.order;
}

Packer::Packer(Backend& backend, cudaStream_t stream) : backend_(backend), stream_(stream) {}

Packer::~Packer() = default;

PackedWeight Packer::pack(const Choice& choice, WeightShard shard) {
  const LayerDesc& layer = choice.layer;
  const Layout layout(layer);
  const Sizes sizes(layer);
  Manifest manifest;
  const std::vector<StoredPart> parts = list_parts(layer, shard, manifest);
  const int64_t parts_offset = manifest.add(parts.data(), std::ssize(parts) * int64_t{sizeof(StoredPart)});

  PackedWeight packed{
      .choice = choice, .values = backend_.allocate(sizes.values), .scales = backend_.allocate(sizes.scales)};
  if (layer.groups.zeros) packed.zeros = backend_.allocate(sizes.zeros);
  if (layer.groups.reordered) packed.order = backend_.uploaded(list_orders(layer, shard));
  if (std::ranges::any_of(shard, [](const WeightPart& part) { return static_cast<bool>(part.bias); })) {
    packed.bias = backend_.uploaded(list_biases(layout, shard));
  }

  if (!stager_) stager_ = std::make_unique<Stager>(backend_, stream_);
  const Buffer stored = backend_.allocate(manifest.bytes());
  stager_->copy(stored.data(), manifest);
  launch(Repack{.layout = layout,
                .type = layer.dtype,
                .stored = stored.as<std::byte>(),
                .parts = reinterpret_cast<const StoredPart*>(stored.as<std::byte>() + parts_offset),
                .part_count = static_cast<int>(parts.size()),
                .order = packed.order.as<int32_t>(),
                .values = packed.values.data(),
                .scales = packed.scales.as<uint32_t>(),
                .zeros = packed.zeros.as<uint16_t>()},
         stream_);
  check(cudaStreamSynchronize(stream_), "repacking integer weights");  // before `stored` goes
  return packed;
}

}  // namespace quire::cuda::integer
