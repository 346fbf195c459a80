#pragma once

#include <cmath>
#include <cstdint>

#include "backend/weights.h"
#include "base/error.h"

namespace quire {

// What every back end asks of a layer with integer weights. Throws Error with the reason.
inline void check_integer_scheme(const LayerDesc& layer) {
  if (layer.input.kind != ActFormat::wide) fail("a layer with FP8 inputs needs FP8 weights");
  const int64_t size = layer.groups.size;
  if (size != 32 && size != 64 && size != 128 && size != layer.inputs) {
    fail("integer weights need groups of 32, 64 or 128 inputs or a whole channel, not of {}", size);
  }
  const Int8Input& input = layer.int8_input;
  if (!std::isnormal(input.scale) || input.scale < 0 || input.zero < -128 || input.zero > 127) {
    fail("INT8 inputs cannot have the scale {} and the zero point {}", input.scale, input.zero);
  }
}

}  // namespace quire
