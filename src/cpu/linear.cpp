#include "cpu/linear.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "base/error.h"
#include "cpu/integer_panels.h"

namespace quire::cpu {
namespace {

bool is_integer(const LayerDesc& layer) { return integer_bits(layer.weights) != 0; }

DType weight_type(const LayerDesc& layer) { return layer.weights == WeightFormat::wide ? layer.dtype : DType::e4m3; }

DType input_type(const LayerDesc& layer) { return layer.input.kind == ActFormat::wide ? layer.dtype : DType::e4m3; }

bool fits_bf16(DType type) { return type == DType::bf16 || type == DType::e4m3; }

// What the kernel takes as input. An int32 stands for a word of any InputForm.
DType operand_type(const Kernels& kernels, const LayerDesc& layer) {
  if (is_integer(layer)) return DType::i32;
  return kernels.bf16_dot && fits_bf16(weight_type(layer)) && fits_bf16(input_type(layer)) ? DType::bf16 : DType::f32;
}

int64_t matrix_count(const LayerDesc& layer) { return std::max(layer.experts, 1); }

// Each expert's panels follow those of the one before.
int64_t matrix_panels(const LayerDesc& layer) { return ceil_div(layer.outputs, kPanel); }

int64_t panel_bytes(const LayerDesc& layer) {
  return is_integer(layer) ? IntegerPanelBytes(layer).codes : layer.inputs * kPanel * size_of(weight_type(layer));
}

// Every output has its own copy of its blocks' scales, so that a part may start anywhere in a panel.
int64_t scales_per_output(const LayerDesc& layer) {
  if (layer.weights == WeightFormat::wide) return 0;
  return layer.weights == WeightFormat::fp8_block ? ceil_div(layer.inputs, kScaleGroup) : 1;
}

int64_t panel_scale_bytes(const LayerDesc& layer) {
  return is_integer(layer) ? IntegerPanelBytes(layer).scales : scales_per_output(layer) * kPanel * size_of(DType::f32);
}

int64_t panel_zero_bytes(const LayerDesc& layer) { return is_integer(layer) ? IntegerPanelBytes(layer).zeros : 0; }

int64_t order_bytes(const LayerDesc& layer) {
  return layer.groups.reordered ? matrix_count(layer) * layer.inputs * size_of(DType::i32) : 0;
}

float* panel_scales(const PackedWeight& packed, int64_t panel) {
  return packed.scales.as<float>() + panel * scales_per_output(packed.choice.layer) * kPanel;
}

float* panel_bias(const PackedWeight& packed, int64_t panel) {
  return packed.bias.data() ? packed.bias.as<float>() + panel * kPanel : nullptr;
}

// Those of an E4M3 part's row.
const float* stored_scales(const LayerDesc& layer, const WeightPart& part, int64_t row) {
  if (layer.weights == WeightFormat::fp8_block) return &part.scales[row / kScaleGroup * scales_per_output(layer)];
  return &part.scales[part.scales.size() == 1 ? 0 : row];
}

// Those of the rows from `row` on.
RowScales input_scales(const Activation& in, int64_t row) {
  static constexpr float kOne = 1;
  const int64_t groups = ceil_div(in.values.cols, kScaleGroup);
  switch (in.format.kind) {
    case ActFormat::fp8_static: return {&in.format.scale};
    case ActFormat::fp8_token: return {in.scales + row, 1};
    case ActFormat::fp8_group: return {in.scales + row * groups, groups, 1};
    default: return {&kOne};
  }
}

void check_shard(const LayerDesc& layer, WeightShard shard) {
  int64_t outputs = 0;
  std::span<const int32_t> order;
  for (const WeightPart& part : shard) {
    if (outputs % layer.outputs == 0) order = part.integers.order;
    QUIRE_CHECK(outputs % layer.outputs + part.outputs() <= layer.outputs);
    QUIRE_CHECK(part.integers.bits == integer_bits(layer.weights));
    QUIRE_CHECK(part.integers || part.values.cols == layer.inputs);
    QUIRE_CHECK(!part.bias || part.bias.count() == part.outputs());
    if (const IntegerMatrix& matrix = part.integers) {
      QUIRE_CHECK(matrix.codes.bytes() * 8 == matrix.outputs * layer.inputs * matrix.bits);
      QUIRE_CHECK(matrix.scales.count() == matrix.outputs * group_count(layer));
      QUIRE_CHECK(!matrix.zeros || layer.groups.zeros);
      QUIRE_CHECK(order.empty() || (layer.groups.reordered && std::ssize(order) == layer.inputs));
      QUIRE_CHECK(std::ranges::equal(matrix.order, order));
    } else if (part.values.dtype != DType::e4m3) {
      QUIRE_CHECK(layer.weights == WeightFormat::wide || layer.weights == WeightFormat::fp8_channel);
    } else if (layer.weights == WeightFormat::fp8_block) {
      QUIRE_CHECK(std::ssize(part.scales) == ceil_div(part.values.rows, kScaleGroup) * scales_per_output(layer));
    } else {
      QUIRE_CHECK(layer.weights != WeightFormat::wide);
      QUIRE_CHECK(part.scales.size() == 1 || std::ssize(part.scales) == part.values.rows);
    }
    outputs += part.outputs();
  }
  QUIRE_CHECK(outputs == matrix_count(layer) * layer.outputs);
}

void pack_orders(const LayerDesc& layer, WeightShard shard, int32_t* orders) {
  int64_t outputs = 0;
  for (const WeightPart& part : shard) {
    const std::span order(orders + outputs / layer.outputs * layer.inputs, layer.inputs);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::copy(part.integers.order, order.begin());
    outputs += part.outputs();
  }
}

template <int64_t kBytes>
void spread(const std::byte* row, int64_t row_bytes, std::byte* panel, int64_t col) {
  for (int64_t line = 0; line < row_bytes / kBytes; ++line) {
    std::memcpy(panel + (line * kPanel + col) * kBytes, row + line * kBytes, kBytes);
  }
}

// The shard's row in a panel's column, or -1 for padding.
int64_t output_at(const LayerDesc& layer, int64_t panel, int64_t col) {
  const int64_t halves = layer.gated ? 2 : 1;
  const int64_t width = kPanel / halves;
  const int64_t output = panel % matrix_panels(layer) * width + col % width;
  if (output >= layer.outputs / halves) return -1;
  return panel / matrix_panels(layer) * layer.outputs + col / width * (layer.outputs / halves) + output;
}

// Rows that one task multiplies by a panel.
struct Block {
  int32_t row;
  int32_t rows;
  int32_t expert;
};

// Cuts each expert's rows into blocks of about one size, and returns their number.
int64_t cut_blocks(int64_t rows, const int32_t* experts, Block* blocks) {
  int64_t count = 0;
  for (int64_t first = 0, end = 0; first < rows; first = end) {
    const int32_t expert = experts ? experts[first] : 0;
    end = experts ? first : rows;
    while (end < rows && experts[end] == expert) ++end;
    const int64_t size = round_up(ceil_div(end - first, ceil_div(end - first, kBlockRows)), kTileRows);
    for (int64_t row = first; row < end; row += size) {
      blocks[count++] = {static_cast<int32_t>(row), static_cast<int32_t>(std::min(size, end - row)), expert};
    }
  }
  return count;
}

void pack_panel(const Kernels& kernels, WeightShard shard, int64_t index, const PackedWeight& packed) {
  const LayerDesc& layer = packed.choice.layer;
  const DType type = weight_type(layer);
  std::byte* panel = packed.values.as<std::byte>() + index * panel_bytes(layer);
  std::vector<std::byte> converted(layer.inputs * size_of(type));
  std::array<IntegerColumn, kPanel> integers;
  if (output_at(layer, index, kPanel - 1) < 0) std::memset(panel, 0, panel_bytes(layer));

  for (int64_t col = 0; col < kPanel; ++col) {
    int64_t row = output_at(layer, index, col);
    if (row < 0) continue;
    auto part = shard.begin();
    for (; row >= part->outputs(); ++part) row -= part->outputs();
    if (const Tensor& bias = part->bias) {
      to_floats(bias.as<std::byte>() + row * size_of(bias.dtype), bias.dtype, {panel_bias(packed, index) + col, 1});
    }
    if (part->integers) {
      integers[col] = {&part->integers, row};
      continue;
    }
    const Tensor source = part->values.slice(row, 1);
    if (type == DType::e4m3) {
      float computed = 0;
      if (source.dtype != type) {
        computed = kernels.quantize(source.data, source.dtype, {ActFormat::fp8_token}, converted.data(), source.cols);
      }
      const float* scales = source.dtype == type ? stored_scales(layer, *part, row) : &computed;
      for (int64_t group = 0; group < scales_per_output(layer); ++group) {
        if (!std::isfinite(scales[group])) fail("row {} of a weight matrix has the FP8 scale {}", row, scales[group]);
        panel_scales(packed, index)[group * kPanel + col] = scales[group];
      }
    } else if (source.dtype != type) {
      kernels.convert(source.data, source.dtype, converted.data(), type, source.cols);
    }
    const std::byte* values = source.dtype == type ? source.as<std::byte>() : converted.data();
    (type == DType::f32 || type == DType::bf16 ? spread<4> : spread<2>)(values, std::ssize(converted), panel, col);
  }
  if (is_integer(layer)) pack_integer_panel(integers, index, packed);
}

}  // namespace

int64_t Linear::packed_bytes(const LayerDesc& layer) {
  return matrix_count(layer) * matrix_panels(layer) *
             (panel_bytes(layer) + panel_scale_bytes(layer) + panel_zero_bytes(layer)) +
         order_bytes(layer);
}

PackedWeight Linear::pack(const Choice& choice, WeightShard shard, FunctionRef<Buffer(int64_t bytes)> allocate) {
  const LayerDesc& layer = choice.layer;
  check_shard(layer, shard);
  const int64_t panels = matrix_count(layer) * matrix_panels(layer);
  const auto zeros = [&](int64_t bytes) {
    Buffer buffer = allocate(bytes);
    std::memset(buffer.data(), 0, buffer.bytes());
    return buffer;
  };

  PackedWeight packed = {.choice = choice, .values = allocate(panels * panel_bytes(layer))};
  prefer_huge_pages(packed.values);
  if (layer.weights != WeightFormat::wide) packed.scales = zeros(panels * panel_scale_bytes(layer));
  if (layer.groups.zeros) packed.zeros = allocate(panels * panel_zero_bytes(layer));
  if (layer.groups.reordered) {
    packed.order = allocate(order_bytes(layer));
    pack_orders(layer, shard, packed.order.as<int32_t>());
  }
  if (std::ranges::any_of(shard, [](const WeightPart& part) { return static_cast<bool>(part.bias); })) {
    packed.bias = zeros(panels * kPanel * size_of(DType::f32));
  }
  workers_.pool.for_each(panels,
                         [&](int64_t index, int /*worker*/) { pack_panel(workers_.kernels, shard, index, packed); });

  const DType operand = operand_type(workers_.kernels, layer);
  if (operand != input_type(layer)) grow(converted_, kPassRows * layer.inputs * size_of(operand));
  if (is_integer(layer)) grow(input_runs_, kPassRows * run_count(layer) * int64_t{sizeof(InputRun)});
  return packed;
}

Tensor Linear::prepare(const PackedWeight& weight, const Tensor& in, const int32_t* experts) {
  const Kernels& kernels = workers_.kernels;
  const LayerDesc& layer = weight.choice.layer;
  const DType operand = operand_type(kernels, layer);
  if (in.dtype == operand) return in;
  const Tensor copy = converted_.view(operand, in.rows, is_integer(layer) ? input_words(layer) : in.cols);
  workers_.for_rows(in.rows, in.cols, [&](int64_t row) {
    if (!is_integer(layer)) {
      return kernels.convert(in.slice(row, 1).data, in.dtype, copy.slice(row, 1).data, operand, in.cols);
    }
    const int32_t* order = weight.order.as<int32_t>();
    if (order && experts) order += experts[row] * layer.inputs;
    kernels.prepare_row({.in = in.slice(row, 1),
                         .order = order,
                         .rounding = layer.int8_input,
                         .run_size = run_size(layer),
                         .form = input_form(layer),
                         .out = copy.slice(row, 1).data,
                         .runs = input_runs_.as<InputRun>() + row * run_count(layer)});
  });
  return copy;
}

void Linear::run(const LinearArgs& args, const int32_t* experts) {
  const Kernels& kernels = workers_.kernels;
  const PackedWeight& weight = *args.weight;
  const LayerDesc& layer = weight.choice.layer;
  const Tensor& values = args.in.values;
  QUIRE_CHECK(values.dtype == input_type(layer) && values.cols == layer.inputs);
  const int64_t halves = layer.gated ? 2 : 1;
  QUIRE_CHECK(args.out.cols * halves == layer.outputs);
  QUIRE_CHECK((experts != nullptr) == (layer.experts > 0));
  const int64_t panels = matrix_panels(layer);

  for (int64_t pass = 0; pass < values.rows; pass += kPassRows) {
    const int32_t* pass_experts = experts ? experts + pass : nullptr;
    const Tensor in = prepare(weight, values.slice(pass, std::min(kPassRows, values.rows - pass)), pass_experts);

    // Panels go fastest, so that a block of input stays in each core's cache.
    std::array<Block, kPassRows> blocks;
    workers_.pool.for_each(cut_blocks(in.rows, pass_experts, blocks.data()) * panels, [&](int64_t index, int worker) {
      const Block& block = blocks[index / panels];
      const int64_t panel = block.expert * panels + index % panels;
      const int64_t row = block.row;
      const int64_t rows = block.rows;
      PanelProduct product = {.in = in.slice(row, rows),
                              .panel = weight.values.as<std::byte>() + panel * panel_bytes(layer),
                              .bias = panel_bias(weight, panel),
                              .gated = layer.gated,
                              .first_output = index % panels * kPanel / halves,
                              .out = args.out.slice(pass + row, rows)};
      if (is_integer(layer)) {
        product.integers = integer_panel(weight, panel, input_runs_.as<InputRun>() + row * run_count(layer));
        return kernels.multiply_integers(product, workers_.scratch(worker));
      }
      product.row_scales = input_scales(args.in, pass + row);
      product.weight_type = weight_type(layer);
      product.scales = panel_scales(weight, panel);
      product.block_scales = layer.weights == WeightFormat::fp8_block;
      kernels.multiply_panel(product, workers_.scratch(worker));
    });
  }
}

}  // namespace quire::cpu
