// The input is a header, `~` and the data or, if it does not start with a brace, a whole file. It is refused with an
// Error, or its tensors fill the data exactly.

#include "checkpoint/safetensors.h"

#include <cstring>

#include "base/error.h"
#include "fuzz/target.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace quire;
  static const fuzz::TemporaryFolder folder;
  std::string_view input = fuzz::as_text(data, size);
  std::string bytes;
  uint64_t length = 0;
  if (input.starts_with('{')) {
    const std::string_view header = fuzz::take_part(input);
    length = header.size();
    bytes.append(reinterpret_cast<const char*>(&length), sizeof length).append(header);
  }
  bytes += input;
  folder.write("model.safetensors", bytes);

  TensorFile file;
  try {
    file = read_safetensors(folder.path() / "model.safetensors");
  } catch (const Error&) {
    return 0;
  }

  std::memcpy(&length, bytes.data(), sizeof length);
  const std::string_view stored = std::string_view(bytes).substr(sizeof length + length);
  size_t total = 0;
  for (const auto& [name, tensor] : file.tensors) {
    // The first number in a type's name is its width.
    size_t bits = tensor.dtype == "BOOL" ? 8 : std::stoul(tensor.dtype.substr(tensor.dtype.find_first_of("123468")));
    for (const int64_t extent : tensor.shape) QUIRE_CHECK(extent >= 0 && !__builtin_mul_overflow(bits, extent, &bits));
    QUIRE_CHECK(stored.find({reinterpret_cast<const char*>(tensor.data), bits / 8}) != std::string_view::npos);
    total += bits / 8;
  }
  QUIRE_CHECK(total == stored.size());
  return 0;
}
