#pragma once

#include <cstdint>
#include <filesystem>

#include "backend/memory.h"

namespace quire::cpu {

// The machine's `total` and `free`, cut down to the limits of this process's cgroups. File cache counts as free.
// `root` is the folder that holds proc/ and sys/.
MemoryUse system_memory(const std::filesystem::path& root = "/");

// Memory that costs nothing until it is written. Throws Error if the system refuses.
Buffer reserve(int64_t bytes);
// Replaces a buffer that is smaller, contents and all.
void grow(Buffer& buffer, int64_t bytes);

// Asks for huge pages under a buffer that is about to be written whole.
void prefer_huge_pages(const Buffer& buffer);

}  // namespace quire::cpu
