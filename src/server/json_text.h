#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

// Replies are written as text: a JSON tree for every token would cost more than all the rest of serving it.
namespace quire {

// Through a buffer on the stack, which is faster than growing `out` for each part.
template <class... Args>
void append_format(std::string& out, fmt::format_string<Args...> format, Args&&... args) {
  fmt::memory_buffer buffer;
  fmt::format_to(fmt::appender(buffer), format, std::forward<Args>(args)...);
  out.append(buffer.data(), buffer.size());
}

// Appends a JSON string. Bytes that are not UTF-8 become U+FFFD.
void append_json_string(std::string& out, std::string_view text);

std::string json_string(std::string_view text);

// Starts an item of a list that is being gathered without its brackets.
inline std::string& next_item(std::string& items) {
  if (!items.empty()) items += ',';
  return items;
}

void append_number(std::string& out, int64_t number);

void append_items(std::string& items, std::span<const int32_t> numbers);

// The body of every error. An empty `param` is null.
std::string error_json(int status, std::string_view type, std::string_view message, std::string_view param = {});

}  // namespace quire
