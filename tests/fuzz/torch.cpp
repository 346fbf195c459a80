// The input is a whole pytorch_model.bin. It is refused with an Error, or each element of its tensors comes from it.

#include "base/error.h"
#include "checkpoint/torch_file.h"
#include "fuzz/target.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace quire;
  const std::string_view input = fuzz::as_text(data, size);
  TensorFile file;
  try {
    add_torch_tensors(input, file);
  } catch (const Error&) {
    return 0;
  }

  for (const auto& [name, tensor] : file.tensors) {
    // The first number in a type's name is its width in bits.
    const std::string& type = tensor.dtype;
    const size_t width = type == "BOOL" ? 1 : std::stoul(type.substr(type.find_first_of("1368"))) / 8;
    size_t bytes = width;
    for (const int64_t extent : tensor.shape)
      QUIRE_CHECK(extent >= 0 && !__builtin_mul_overflow(bytes, extent, &bytes));
    QUIRE_CHECK(bytes <= 2 * size);
    const auto* elements = reinterpret_cast<const char*>(tensor.data);
    for (size_t at = 0; at < bytes; at += width) QUIRE_CHECK(input.find({elements + at, width}) != input.npos);
  }
  return 0;
}
