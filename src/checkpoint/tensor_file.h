#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace quire {

using Shape = std::vector<int64_t>;

struct StoredTensor {
  std::string dtype;  // as safetensors spells it: "BF16"
  Shape shape;
  const std::byte* data = nullptr;  // row-major, and not necessarily aligned
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// The tensors of one file, with the memory that they lie in. Copies share the memory, and the last one frees it.
struct TensorFile {
  // Maps a file read-only, and adds it to `memory`. Fails if it is plainly not the file that was meant.
  std::string_view map(const std::filesystem::path& path);

  StoredTensors tensors;
  std::vector<std::shared_ptr<const void>> memory;
};

}  // namespace quire
