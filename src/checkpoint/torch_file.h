#pragma once

#include <filesystem>
#include <string_view>

#include "checkpoint/tensor_file.h"

namespace quire {

// Maps a state dict that torch.save wrote, as a zip archive or in the form of torch before 1.6. Nothing in it is run.
// Tensors may share memory. One that is not row-major in the file is copied.
TensorFile read_torch_file(const std::filesystem::path& path);

// The same for a file's contents, which must outlive `file`.
void add_torch_tensors(std::string_view bytes, TensorFile& file);

}  // namespace quire
