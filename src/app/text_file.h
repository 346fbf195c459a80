#pragma once

#include <string>

namespace quire {

// A file or a pipe as an editor on any system may have saved it: a byte-order mark is dropped, UTF-16 becomes UTF-8,
// and every line ends in \n alone. Other bytes pass unchecked.
std::string read_text_file(const std::string& path);

}  // namespace quire
