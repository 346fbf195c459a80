#pragma once

#include <cstdint>
#include <span>
#include <string_view>

// AMD's e4m3fnuz. A code is worth half of what it is in E4M3, but 0x7f and 0xff are +-240, and 0x80 is the only NaN.
namespace quire {

inline constexpr std::string_view kFnuzType = "F8_E4M3FNUZ";  // in safetensors

// Writes the tensor `name` as E4M3, and returns the factor that its scales must be multiplied by. Fails on a NaN.
//
// Without +-240 the codes stay and the factor is 0.5, which is exact. With it the values stay and the factor is 1;
// the odd codes below 2^-6 then move by 2^-10, which is 4 millionths of the largest value.
float fnuz_to_e4m3(std::string_view name, std::span<const uint8_t> fnuz, std::span<uint8_t> e4m3);

}  // namespace quire
