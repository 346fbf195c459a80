#include "app/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "app/flag_values.h"
#include "app/json_values.h"
#include "app/text_file.h"
#include "base/error.h"
#include "server/json_text.h"
#include "text/utf8.h"

namespace quire {
namespace {

constexpr size_t kMaxJsonBytes = size_t{1} << 20;  // aliases can make a small file stand for any amount

std::string scalar_json(const YAML::Node& node) {
  const std::string& text = node.Scalar();
  if (node.Tag() != "?") return json_string(text);  // quoted or tagged
  const std::string word = lower_case(text);
  if (word == "true" || word == "yes" || word == "on") return "true";
  if (word == "false" || word == "no" || word == "off") return "false";

  std::string digits = text.substr(text.starts_with('+') ? 1 : 0);
  if (!digits.starts_with('_')) std::erase(digits, '_');
  const auto reads_as = [&](auto& number) {
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
    return error == std::errc() && end == digits.data() + digits.size();
  };
  if (int64_t number = 0; reads_as(number)) return std::to_string(number);
  if (double number = 0; reads_as(number) && std::isfinite(number)) return fmt::format("{:.17e}", number);
  return json_string(text);
}

void append_json(std::string& json, const YAML::Node& node, int depth) {
  if (depth > kMaxJsonDepth || json.size() > kMaxJsonBytes) {
    throw YAML::Exception(node.Mark(), "the value is too large or too deeply nested");
  }
  if (!node.IsMap() && !node.IsSequence()) {
    json += node.IsScalar() ? scalar_json(node) : "null";
    return;
  }
  json += node.IsMap() ? '{' : '[';
  const size_t start = json.size();
  for (const auto& item : node) {
    if (json.size() > start) json += ',';
    if (node.IsMap() && (!item.first.IsScalar() || item.first.Scalar() == "<<")) {
      throw YAML::Exception(item.first.Mark(), "a key must be a plain name, and merges with << are not supported");
    }
    if (node.IsMap()) json += json_string(item.first.Scalar()) + ':';
    append_json(json, node.IsMap() ? item.second : YAML::Node(item), depth + 1);
  }
  json += node.IsMap() ? '}' : ']';
}

std::string json_of(const YAML::Node& node) {
  std::string json;
  append_json(json, node, 0);
  return json;
}

ConfigEntry read_entry(const YAML::Node& key, const YAML::Node& value) {
  if (!key.IsScalar()) throw YAML::Exception(key.Mark(), "a key must be a flag's name");
  ConfigEntry entry{.key = key.Scalar(), .line = key.Mark().line + 1, .json = json_of(value)};
  if (value.IsMap()) entry.kind = ConfigEntry::map;
  if (value.IsScalar()) {
    entry.kind = ConfigEntry::scalar;
    entry.words = {value.Scalar()};
  }
  if (value.IsSequence()) {
    entry.kind = ConfigEntry::list;
    for (const auto& item : value) entry.words.push_back(item.IsScalar() ? item.Scalar() : json_of(item));
  }
  return entry;
}

// yaml-cpp's messages leave out these causes, which an editor does not show either.
const char* unseen_cause(const std::string& text, int line) {
  const std::vector<std::string> lines = split(text, '\n');
  const std::string near = line >= 0 && line < std::ssize(lines) ? lines[line] + lines[std::max(line - 1, 0)] : "";
  if (near.find('\t') != near.npos) return " (there is a tab here: indent with spaces)";
  if (near.find("\xC2\xA0") != near.npos) return " (there is a no-break space here: type a plain one)";
  return "";
}

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::string& path) {
  const std::string text = read_text_file(path);
  if (const size_t valid = text::valid_length(text); valid < text.size()) {
    fail("{}, line {}: the text is not UTF-8", path, std::ranges::count(text.substr(0, valid), '\n') + 1);
  }
  try {
    std::vector<ConfigEntry> entries;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (document.IsNull()) continue;
      if (!entries.empty()) throw YAML::Exception(document.Mark(), "a second document starts here");
      if (!document.IsMap()) throw YAML::Exception(document.Mark(), "the lines must read `flag-name: value`");
      for (const auto& item : document) entries.push_back(read_entry(item.first, item.second));
    }
    return entries;
  } catch (const YAML::Exception& error) {
    fail("{}, line {}: {}{}", path, error.mark.line + 1, error.msg, unseen_cause(text, error.mark.line));
  }
}

}  // namespace quire
