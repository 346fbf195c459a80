#include "checkpoint/tensor_file.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <bit>

#include "base/error.h"
#include "checkpoint/files.h"

namespace quire {

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

std::string_view TensorFile::map(const std::filesystem::path& path) {
  constexpr size_t kFewestBytes = 8;  // of any format
  const checkpoint::File file(path, O_RDONLY);
  const size_t size = file.size();
  if (size < kFewestBytes) fail("{} is cut short, at {} bytes: download it again", path.string(), size);
  void* start = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (start == MAP_FAILED) file.fail_to("map");
  memory.emplace_back(start, [size](void* mapping) { ::munmap(mapping, size); });

  const std::string_view bytes(static_cast<const char*>(start), size);
  if (bytes.starts_with("version https://git-lfs")) {
    fail("{} is only a Git LFS pointer: run `git lfs pull`", path.string());
  }
  return bytes;
}

}  // namespace quire
