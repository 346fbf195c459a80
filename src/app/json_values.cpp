#include "app/json_values.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cctype>

#include "app/flag_values.h"
#include "base/error.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;

// Copying and printing a value recurse, so its depth is bounded first.
void check_depth(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\\') ++at;
    if (!quoted) depth += c == '[' || c == '{' ? 1 : c == ']' || c == '}' ? -1 : 0;
    if (depth > kMaxJsonDepth) fail("the JSON is nested more than {} deep", kMaxJsonDepth);
  }
}

Json parse(std::string_view text) {
  check_depth(text);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    std::string_view cause = error.what();  // "[id] parse error at PLACE: syntax error while parsing X - CAUSE"
    cause.remove_prefix(cause.find(']') + 2);
    if (const size_t dash = cause.find(" - "); dash != cause.npos) cause.remove_prefix(dash + 3);
    const auto* syntax = dynamic_cast<const Json::parse_error*>(&error);
    fail("this is not valid JSON{}: {}", syntax ? fmt::format(" at byte {}", syntax->byte) : "",
         cause.substr(0, cause.find("; last read")));
  }
}

std::string print(const Json& json) {
  try {
    return json.dump();
  } catch (const Json::type_error&) {
    fail("the text is not UTF-8");
  }
}

bool is_size(std::string_view word) {
  return word.size() > 1 && word.find_first_not_of("0123456789.") == word.size() - 1 &&
         std::string_view("kmgtKMGT").find(word.back()) != word.npos;
}

// Copies the string that starts at `at`, in either kind of quotes, as a JSON string.
void copy_string(std::string_view text, size_t& at, std::string& json) {
  const char quote = text[at++];
  json += '"';
  for (; at < text.size() && text[at] != quote; ++at) {
    const bool escaped = text[at] == '\\' && at + 1 < text.size();
    if (escaped) ++at;
    if (escaped ? text[at] != '\'' : text[at] == '"') json += '\\';
    json += text[at];
  }
  if (at++ < text.size()) json += '"';
}

// What is JSON already comes out as it went in.
std::string translate_python(std::string_view text) {
  const auto in_word = [&](size_t at) {
    return at < text.size() && (std::isalnum(static_cast<unsigned char>(text[at])) || text[at] == '.');
  };
  std::string json;
  for (size_t at = 0; at < text.size();) {
    const char c = text[at];
    if (c == '"' || c == '\'') {
      copy_string(text, at, json);
    } else if (in_word(at)) {
      std::string word;
      while (in_word(at)) word += text[at++];
      if (is_size(word)) word = std::to_string(parse_size(word, kMostInt64));
      json += word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
    } else {
      const size_t next = text.find_first_not_of(" \t\r\n", ++at);
      const bool trailing = c == ',' && next != text.npos && std::string_view("]})").find(text[next]) != text.npos;
      json += trailing ? ' ' : c == '(' ? '[' : c == ')' ? ']' : c;
    }
  }
  return json;
}

}  // namespace

std::string normalize_json(std::string_view text) { return print(parse(translate_python(text))); }

std::string with_member(std::string_view object, std::string_view path, std::string_view value) {
  const bool append = path.ends_with('+');
  if (append) path.remove_suffix(1);
  const std::vector<std::string> keys = split(path, '.');
  if (std::ssize(keys) > kMaxJsonDepth) fail("the JSON is nested more than {} deep", kMaxJsonDepth);

  Json whole = parse(object);
  if (!whole.is_object()) fail("this is not a JSON object");
  Json* place = &whole;
  for (const std::string& key : keys) {
    if (key.empty()) fail("a key is missing beside a dot");
    if (!place->is_object()) *place = Json::object();
    place = &(*place)[key];
  }
  if (append) {
    if (!place->is_array()) *place = Json::array();
    for (const std::string& item : split(value, ',')) place->push_back(item);
  } else if (value.starts_with('{') || value.starts_with('[') || Json::accept(value) || is_size(value) ||
             value == "True" || value == "False" || value == "None") {
    const Json given = parse(translate_python(value));
    if (given.is_object() && place->is_object()) {
      place->update(given, /*merge_objects=*/true);
    } else {
      *place = given;
    }
  } else {
    *place = std::string(value);
  }
  return print(whole);
}

std::map<std::string, std::string> json_members(std::string_view object) {
  const Json json = parse(object);
  if (!json.is_object()) fail("this is not a JSON object");
  std::map<std::string, std::string> members;
  for (auto member = json.begin(); member != json.end(); ++member) members.emplace(member.key(), print(*member));
  return members;
}

std::vector<std::string> json_texts(std::string_view list) {
  const Json json = parse(list);
  if (!json.is_array() || !std::all_of(json.begin(), json.end(), [](const Json& item) { return item.is_string(); })) {
    fail(R"(this is not a JSON list of strings, such as ["a", "b"])");
  }
  return {json.begin(), json.end()};
}

std::string json_text(std::string_view string) {
  const Json json = parse(string);
  if (!json.is_string()) fail("this is not a string");
  return json.get<std::string>();
}

}  // namespace quire
