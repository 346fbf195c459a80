#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

// JSON that users type, passed around as compact text. Each function throws Error for text that is not what it wants.
namespace quire {

inline constexpr int kMaxJsonDepth = 256;

// Takes JSON or a Python literal, either with sizes such as 8k in place of numbers.
std::string normalize_json(std::string_view text);

// `object` with `value` at `path`, whose keys are joined by dots. The value is read as JSON, else as a size, else as
// text. A path that ends in `+` appends the comma-separated texts to a list.
std::string with_member(std::string_view object, std::string_view path, std::string_view value);

// Both take strict JSON. The members' values are JSON too, with their keys in the order given.
std::map<std::string, std::string> json_members(std::string_view object);
std::vector<std::string> json_texts(std::string_view list);

std::string json_text(std::string_view string);

}  // namespace quire
