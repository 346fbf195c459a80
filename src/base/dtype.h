#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace quire {

enum class DType : uint8_t { f32, f16, bf16, e4m3, e5m2, i32 };

inline constexpr float kE4m3Max = 448;
inline constexpr float kE5m2Max = 57344;

constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }

constexpr int size_of(DType type) {
  switch (type) {
    case DType::e4m3:
    case DType::e5m2: return 1;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 4;
  }
}

// As users spell it: "bfloat16". fmt finds it by this name.
std::string_view format_as(DType type);

// Portable conversions for loading and for tests; kernels have their own. Narrowing rounds to nearest, ties to even.
// FP8 saturates at its largest finite value, infinities included; a NaN stays a NaN.
float f16_to_float(uint16_t bits);
float bf16_to_float(uint16_t bits);
float e4m3_to_float(uint8_t bits);
float e5m2_to_float(uint8_t bits);
uint16_t float_to_f16(float value);
uint16_t float_to_bf16(float value);
uint8_t float_to_e4m3(float value);
uint8_t float_to_e5m2(float value);

// The same for arrays of any floating-point `type`, which need not be aligned.
void to_floats(const void* source, DType type, std::span<float> values);
void from_floats(std::span<const float> values, DType type, void* destination);

}  // namespace quire
