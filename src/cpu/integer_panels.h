#pragma once

#include <cstdint>
#include <span>

#include "backend/weights.h"
#include "base/math.h"
#include "cpu/kernels.h"

// Integer weights of any packing, brought into the panels that IntegerPanel describes.
namespace quire::cpu {

// Refuses a layer whose codes or groups fit no panel.
void check_integer_layer(const LayerDesc& layer);

inline int64_t group_count(const LayerDesc& layer) { return ceil_div(layer.inputs, layer.groups.size); }

inline int64_t run_size(const LayerDesc& layer) { return group_count(layer) > 1 ? layer.groups.size : kScaleGroup; }
inline int64_t run_count(const LayerDesc& layer) { return ceil_div(layer.inputs, run_size(layer)); }

// The fastest form that keeps the precision of the layer's inputs.
InputForm input_form(const LayerDesc& layer);

// 32-bit words in a row of input of that form.
int64_t input_words(const LayerDesc& layer);

// What one panel takes in each of a PackedWeight's buffers.
struct IntegerPanelBytes {
  explicit IntegerPanelBytes(const LayerDesc& layer);

  int64_t codes;
  int64_t scales;
  int64_t zeros;
};

// A panel's column. Padding has no matrix.
struct IntegerColumn {
  const IntegerMatrix* matrix = nullptr;
  int64_t output = 0;
};

void pack_integer_panel(std::span<const IntegerColumn, kPanel> columns, int64_t index, const PackedWeight& packed);

IntegerPanel integer_panel(const PackedWeight& packed, int64_t index, const InputRun* input_runs);

}  // namespace quire::cpu
