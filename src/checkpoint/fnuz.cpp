#include "checkpoint/fnuz.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/dtype.h"
#include "base/error.h"

namespace quire {

float fnuz_to_e4m3(std::string_view name, std::span<const uint8_t> fnuz, std::span<uint8_t> e4m3) {
  QUIRE_CHECK(fnuz.size() == e4m3.size());
  const auto holds = [&](int code) { return std::memchr(fnuz.data(), code, fnuz.size()) != nullptr; };
  if (holds(0x80)) fail("the e4m3fnuz tensor {} holds a NaN (0x80)", name);
  if (!holds(0x7f) && !holds(0xff)) {
    std::ranges::copy(fnuz, e4m3.begin());
    return 0.5F;
  }
  std::array<uint8_t, 256> codes{};
  for (int code = 0; code < 0x80; ++code) {
    codes[code] = float_to_e4m3(code == 0x7f ? 240 : e4m3_to_float(code) / 2);
    codes[code | 0x80] = codes[code] | 0x80;
  }
  std::ranges::transform(fnuz, e4m3.begin(), [&](uint8_t code) { return codes[code]; });
  return 1;
}

}  // namespace quire
