#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace quire {

enum class DType : uint8_t { f32, f16, bf16, e4m3, i32 };

inline constexpr float kE4m3Max = 448;

constexpr int size_of(DType type) {
  switch (type) {
    case DType::e4m3: return 1;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 4;
  }
}

// As users spell it: "bfloat16". fmt finds it by this name.
std::string_view format_as(DType type);

// Portable conversions for loading and for tests; kernels have their own. Narrowing rounds to nearest, ties to even.
// E4M3 saturates at 448, infinities included; a NaN stays a NaN.
float f16_to_float(uint16_t bits);
float bf16_to_float(uint16_t bits);
float e4m3_to_float(uint8_t bits);
uint16_t float_to_f16(float value);
uint16_t float_to_bf16(float value);
uint8_t float_to_e4m3(float value);

// The same for arrays of any floating-point `type`, which need not be aligned.
void to_floats(const void* source, DType type, std::span<float> values);
void from_floats(std::span<const float> values, DType type, void* destination);

}  // namespace quire
