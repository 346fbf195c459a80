#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quire {

// A file or a pipe as an editor on any system may have saved it: a byte-order mark is dropped, UTF-16 becomes UTF-8,
// and every line ends in \n alone. Other bytes pass unchecked.
std::string read_text_file(const std::string& path);

struct Line {
  size_t number;
  std::string_view text;
};

// Those that are not blank.
std::vector<Line> filled_lines(std::string_view text);

}  // namespace quire
