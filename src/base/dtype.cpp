#include "base/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace quire {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

constexpr float power_of_two(int exponent) { return std::bit_cast<float>(static_cast<uint32_t>(127 + exponent) << 23); }

// A format's exponent and mantissa fields as a number, without its sign, infinities and NaNs.
template <int kMantissa, int kBias>
float widen(uint32_t magnitude) {
  if (magnitude >> kMantissa == 0) return static_cast<float>(magnitude) * power_of_two(1 - kBias - kMantissa);
  return std::bit_cast<float>((magnitude << (23 - kMantissa)) + ((127U - kBias) << 23));
}

template <int kMantissa, int kBias>
uint32_t narrow(float magnitude) {
  if (magnitude < power_of_two(1 - kBias)) {
    return static_cast<uint32_t>(std::nearbyint(magnitude * power_of_two(kBias + kMantissa - 1)));
  }
  constexpr int kDropped = 23 - kMantissa;
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127U - kBias) << 23);
  return (bits + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1)) >> kDropped;
}

template <class Bits, class Convert>
void read_all(const void* source, std::span<float> values, Convert convert) {
  for (size_t i = 0; i < values.size(); ++i) {
    Bits bits;
    std::memcpy(&bits, static_cast<const char*>(source) + i * sizeof bits, sizeof bits);
    values[i] = convert(bits);
  }
}

template <class Convert>
void write_all(std::span<const float> values, void* destination, Convert convert) {
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = convert(values[i]);
    std::memcpy(static_cast<char*>(destination) + i * sizeof bits, &bits, sizeof bits);
  }
}

}  // namespace

std::string_view format_as(DType type) {
  switch (type) {
    case DType::f32: return "float32";
    case DType::f16: return "float16";
    case DType::bf16: return "bfloat16";
    case DType::e4m3: return "fp8_e4m3";
    case DType::e5m2: return "fp8_e5m2";
    case DType::i32: return "int32";
  }
  return "unknown";
}

float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffU;
  if (magnitude > 0x7c00) return kNan;
  const float value = magnitude == 0x7c00 ? std::numeric_limits<float>::infinity() : widen<10, 15>(magnitude);
  return bits & 0x8000U ? -value : value;
}

float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

float e4m3_to_float(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7fU;
  if (magnitude == 0x7f) return kNan;
  return bits & 0x80U ? -widen<3, 7>(magnitude) : widen<3, 7>(magnitude);
}

float e5m2_to_float(uint8_t bits) { return f16_to_float(bits << 8); }

uint16_t float_to_f16(float value) {
  if (std::isnan(value)) return 0x7e00;
  return (std::signbit(value) ? 0x8000 : 0) | narrow<10, 15>(std::min(std::abs(value), 65536.0F));
}

uint16_t float_to_bf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

uint8_t float_to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  return (std::signbit(value) ? 0x80 : 0) | narrow<3, 7>(std::min(std::abs(value), kE4m3Max));
}

uint8_t float_to_e5m2(float value) {
  if (std::isnan(value)) return 0x7f;
  return (std::signbit(value) ? 0x80 : 0) | narrow<2, 15>(std::min(std::abs(value), kE5m2Max));
}

void to_floats(const void* source, DType type, std::span<float> values) {
  QUIRE_CHECK(type != DType::i32);
  switch (type) {
    case DType::f16: return read_all<uint16_t>(source, values, [](uint16_t bits) { return f16_to_float(bits); });
    case DType::bf16: return read_all<uint16_t>(source, values, [](uint16_t bits) { return bf16_to_float(bits); });
    case DType::e4m3: return read_all<uint8_t>(source, values, [](uint8_t bits) { return e4m3_to_float(bits); });
    case DType::e5m2: return read_all<uint8_t>(source, values, [](uint8_t bits) { return e5m2_to_float(bits); });
    default: return read_all<float>(source, values, [](float value) { return value; });
  }
}

void from_floats(std::span<const float> values, DType type, void* destination) {
  QUIRE_CHECK(type != DType::i32);
  switch (type) {
    case DType::f16: return write_all(values, destination, [](float value) { return float_to_f16(value); });
    case DType::bf16: return write_all(values, destination, [](float value) { return float_to_bf16(value); });
    case DType::e4m3: return write_all(values, destination, [](float value) { return float_to_e4m3(value); });
    case DType::e5m2: return write_all(values, destination, [](float value) { return float_to_e5m2(value); });
    default: return write_all(values, destination, [](float value) { return value; });
  }
}

}  // namespace quire
