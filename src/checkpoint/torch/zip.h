#pragma once

#include <map>
#include <string_view>

namespace quire::checkpoint {

inline constexpr std::string_view kZipStart = "PK\3\4";

// The bytes of each member of a zip archive, by name; both point into `file`. Fails if one is compressed.
std::map<std::string_view, std::string_view> read_zip(std::string_view file);

}  // namespace quire::checkpoint
