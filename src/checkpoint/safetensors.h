#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace quire {

using Shape = std::vector<int64_t>;

struct StoredTensor {
  std::string dtype;  // as the file spells it: "BF16"
  Shape shape;
  const std::byte* data = nullptr;  // not necessarily aligned
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// One safetensors file, checked and mapped read-only. Copies share the mapping, and the last one ends it.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const StoredTensors& tensors() const { return tensors_; }

 private:
  std::shared_ptr<const std::byte> mapping_;
  StoredTensors tensors_;
};

}  // namespace quire
