#pragma once

#include <filesystem>

#include "checkpoint/tensor_file.h"

namespace quire {

// Maps the file, and checks that its tensors fill it exactly.
TensorFile read_safetensors(const std::filesystem::path& path);

}  // namespace quire
