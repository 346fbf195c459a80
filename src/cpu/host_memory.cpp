#include "cpu/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "base/error.h"

namespace quire::cpu {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kAlignment = 256;
constexpr int64_t kSmallestMapping = 1 << 20;

// The number after `key` at the start of a line, or with no key the file's first word.
std::optional<int64_t> read_number(const fs::path& path, const std::string& key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};

constexpr CgroupFiles kVersion1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                                   "total_active_file", "total_inactive_file"};
constexpr CgroupFiles kVersion2 = {"sys/fs/cgroup", "memory.max", "memory.current", "active_file", "inactive_file"};

// Every ancestor's limit binds too. In a container only the top folder may exist.
void apply_limits(const fs::path& root, const CgroupFiles& files, fs::path group, MemoryUse& use) {
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group;
    if (const auto limit = read_number(folder / files.limit);
        limit && *limit < std::numeric_limits<int64_t>::max() / 2) {
      const int64_t used = read_number(folder / files.usage).value_or(0) -
                           read_number(folder / "memory.stat", files.active_cache).value_or(0) -
                           read_number(folder / "memory.stat", files.inactive_cache).value_or(0);
      use.total = std::min(use.total, *limit);
      use.free = std::min(use.free, *limit - used);
    }
    if (group.empty()) return;
  }
}

}  // namespace

MemoryUse system_memory(const fs::path& root) {
  const int64_t page_kib = sysconf(_SC_PAGESIZE) / 1024;
  const fs::path meminfo = root / "proc/meminfo";
  MemoryUse use = {.total = read_number(meminfo, "MemTotal:").value_or(sysconf(_SC_PHYS_PAGES) * page_kib) * 1024,
                   .free = read_number(meminfo, "MemAvailable:").value_or(sysconf(_SC_AVPHYS_PAGES) * page_kib) * 1024};

  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group);) {
    if (controllers.empty() || controllers.find("memory") != std::string::npos) {
      apply_limits(root, controllers.empty() ? kVersion2 : kVersion1, fs::path(group).relative_path(), use);
    }
  }
  use.free = std::clamp<int64_t>(use.free, 0, use.total);
  return use;
}

Buffer reserve(int64_t bytes) {
  QUIRE_CHECK(bytes >= 0);
  if (bytes < kSmallestMapping) {
    void* data = nullptr;
    if (posix_memalign(&data, kAlignment, std::max<int64_t>(bytes, 1)) == 0) {
      return {data, bytes, [](void* block) { std::free(block); }};
    }
  } else {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data != MAP_FAILED) return {data, bytes, [bytes](void* mapping) { munmap(mapping, bytes); }};
  }
  fail("out of memory: the system refused {} bytes", bytes);
}

void grow(Buffer& buffer, int64_t bytes) {
  if (bytes > buffer.bytes()) buffer = reserve(bytes);
}

void prefer_huge_pages(const Buffer& buffer) {
  if (buffer.bytes() >= kSmallestMapping) madvise(buffer.data(), buffer.bytes(), MADV_HUGEPAGE);
}

}  // namespace quire::cpu
