#include "cpu/integer_panels.h"

#include <array>

#include "backend/integer_scheme.h"
#include "base/error.h"

namespace quire::cpu {
namespace {

template <int kBits, bool kForDigits = false>
void pack_codes(std::span<const IntegerColumn, kPanel> columns, int64_t inputs, uint32_t* words) {
  constexpr int kCodes = 32 / kBits;
  for (int64_t first = 0; first < inputs; first += kCodes) {
    for (const auto& [matrix, output] : columns) {
      uint32_t word = 0;
      for (int i = 0; matrix && i < kCodes; ++i) {
        const uint32_t code = matrix->code(output, matrix->input_at(first + i));
        word |= kForDigits ? code << code_place_for_digits(i) : (code ^ matrix->middle()) << code_place(kBits, i);
      }
      *words++ = word;
    }
  }
}

}  // namespace

void check_integer_layer(const LayerDesc& layer) {
  const int bits = integer_bits(layer.weights);
  if (layer.inputs % (32 / bits) != 0) {
    fail("{}-bit weights need a multiple of {} inputs, not {}", bits, 32 / bits, layer.inputs);
  }
  check_integer_scheme(layer);
}

InputForm input_form(const LayerDesc& layer) {
  if (layer.dtype == DType::bf16 || layer.int8_input.kind != Int8Input::none) return InputForm::pairs;
  return layer.dtype == DType::f16 && layer.weights == WeightFormat::int4 ? InputForm::digits : InputForm::floats;
}

int64_t input_words(const LayerDesc& layer) {
  switch (input_form(layer)) {
    case InputForm::pairs: return layer.inputs / 2;
    case InputForm::digits: return layer.inputs / 4 * kDigits;
    default: return layer.inputs;
  }
}

IntegerPanelBytes::IntegerPanelBytes(const LayerDesc& layer)
    : codes(layer.inputs * kPanel * integer_bits(layer.weights) / 8),
      scales(group_count(layer) * kPanel * size_of(layer.groups.scale_type)),
      zeros(layer.groups.zeros ? group_count(layer) * kPanel : 0) {}

void pack_integer_panel(std::span<const IntegerColumn, kPanel> columns, int64_t index, const PackedWeight& packed) {
  const LayerDesc& layer = packed.choice.layer;
  const IntegerPanelBytes bytes(layer);
  auto* words = packed.values.as<uint32_t>() + index * bytes.codes / 4;
  const auto pack_nibbles = input_form(layer) == InputForm::digits ? pack_codes<4, true> : pack_codes<4>;
  (layer.weights == WeightFormat::int4 ? pack_nibbles : pack_codes<8>)(columns, layer.inputs, words);

  const DType scale_type = layer.groups.scale_type;
  std::byte* scales = packed.scales.as<std::byte>() + index * bytes.scales;
  int8_t* zeros = packed.zeros.as<int8_t>() + index * bytes.zeros;
  for (int64_t group = 0; group < group_count(layer); ++group) {
    std::array<float, kPanel> line{};
    for (int col = 0; col < kPanel; ++col) {
      const auto& [matrix, output] = columns[col];
      if (matrix) line[col] = matrix->scale(output, group);
      if (zeros) *zeros++ = static_cast<int8_t>(matrix ? matrix->zero(output, group) - matrix->middle() : 0);
    }
    from_floats(line, scale_type, scales + group * kPanel * size_of(scale_type));
  }
}

IntegerPanel integer_panel(const PackedWeight& packed, int64_t index, const InputRun* input_runs) {
  const LayerDesc& layer = packed.choice.layer;
  const IntegerPanelBytes bytes(layer);
  return {.form = input_form(layer),
          .bits = integer_bits(layer.weights),
          .run_size = run_size(layer),
          .runs = run_count(layer),
          .grouped = group_count(layer) > 1,
          .scales = packed.scales.as<std::byte>() + index * bytes.scales,
          .scale_type = layer.groups.scale_type,
          .zeros = packed.zeros.as<int8_t>() + index * bytes.zeros,
          .input_runs = input_runs};
}

}  // namespace quire::cpu
