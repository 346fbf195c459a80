#include "app/text_file.h"

#include <fcntl.h>

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "checkpoint/files.h"
#include "text/utf8.h"

namespace quire {
namespace {

std::string from_utf16(std::string_view bytes, bool big_endian, const std::string& path) {
  size_t at = 0;
  const auto next = [&]() -> char32_t {
    if (at + 2 > bytes.size()) fail("{} is UTF-16, and ends within a character", path);
    const auto first = static_cast<uint8_t>(bytes[at++]);
    const auto second = static_cast<uint8_t>(bytes[at++]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  while (at < bytes.size()) {
    char32_t character = next();
    if (character >= 0xD800 && character < 0xE000) {
      const char32_t low = character < 0xDC00 ? next() : 0;
      if (low < 0xDC00 || low >= 0xE000) fail("{} is not valid UTF-16 near byte {}", path, at);
      character = 0x10000 + ((character - 0xD800) << 10) + (low - 0xDC00);
    }
    text::append_character(text, character);
  }
  return text;
}

}  // namespace

std::string read_text_file(const std::string& path) {
  const checkpoint::File file(path, O_RDONLY);
  std::string text;
  std::vector<char> buffer(size_t{1} << 16);
  while (const size_t count = file.read(buffer)) text.append(buffer.data(), count);

  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = from_utf16(text, text[0] == '\xFE', path);
  if (text.size() > 1 && (text[0] == 0) != (text[1] == 0)) text = from_utf16(text, text[0] == 0, path);
  if (text.ends_with('\x1A')) text.pop_back();  // DOS's end of file

  size_t kept = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    // Files that were joined have a mark at the start of each.
    if ((kept == 0 || text[kept - 1] == '\n') && text.compare(at, 3, "\xEF\xBB\xBF") == 0) {
      at += 2;
    } else if (text[at] != '\r') {
      text[kept++] = text[at];
    } else if (text[at + 1] != '\n') {
      text[kept++] = '\n';
    }
  }
  text.resize(kept);
  return text;
}

std::vector<Line> filled_lines(std::string_view text) {
  std::vector<Line> lines;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (line.find_first_not_of(" \t") != line.npos) lines.push_back({number, line});
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

}  // namespace quire
