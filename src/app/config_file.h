#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace quire {

// One key at the top of a YAML file.
struct ConfigEntry {
  enum Kind : uint8_t { null, scalar, list, map };

  std::string key;
  int line = 0;
  Kind kind = null;
  std::vector<std::string> words;  // the scalar or the list's items, as they were written
  std::string json;
};

// Throws Error, which names the line, unless the file holds one map or nothing.
std::vector<ConfigEntry> read_config_file(const std::string& path);

}  // namespace quire
