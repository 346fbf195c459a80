#pragma once

#include <cstdint>

namespace quire {

// Which weight files may be fetched and read.
enum class LoadFormat : uint8_t {
  any,  // safetensors if there are any
  safetensors,
  torch,  // pytorch_model.bin
};

}  // namespace quire
