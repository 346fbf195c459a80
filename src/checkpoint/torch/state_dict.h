#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tensor_file.h"

namespace quire::checkpoint {

// A run of elements that a torch file holds once, however many tensors lie in it.
struct TorchStorage {
  std::string key;
  int64_t count = 0;
  int64_t bytes = 0;
};

// Its elements are known to lie inside the storage, and their size to fit an int64_t.
struct TorchTensor {
  std::string name;
  std::string_view dtype;  // as safetensors spells it
  int64_t width = 0;       // of an element, in bytes
  TorchStorage storage;
  int64_t offset = 0;  // in elements, like the strides
  Shape shape, strides;
  int64_t count = 0;
};

// Reads the pickle at the front of `bytes`, and removes it. It must hold a dict of tensors and nothing else.
std::vector<TorchTensor> read_state_dict(std::string_view& bytes);

}  // namespace quire::checkpoint
