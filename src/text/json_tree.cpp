#include "text/json_tree.h"

#include <nlohmann/json.hpp>

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/error.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;

// Of a repeated key the first place and the last value count, as in Python.
Json make_object(std::vector<std::string>& keys, Json::array_t& values) {
  constexpr size_t kFewKeys = 16;
  Json::object_t object;
  object.reserve(keys.size());
  std::unordered_map<std::string_view, Json*> places;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (keys.size() <= kFewKeys) {
      object[keys[i]] = std::move(values[i]);
      continue;
    }
    Json*& place = places[keys[i]];
    if (!place) place = &object.emplace_back(keys[i], nullptr).second;
    *place = std::move(values[i]);
  }
  return Json(std::move(object));
}

// The library's SAX interface.
class Builder {
 public:
  Builder(std::string_view what, size_t max_depth, size_t max_members)
      : what_(what), max_depth_(max_depth), max_members_(max_members) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t&) { return false; }

  bool start_array(size_t) { return open(); }
  bool start_object(size_t) { return open(); }
  bool end_array() { return add(std::move(close().values)); }

  bool key(std::string& name) {
    std::vector<std::string>& keys = open_.back().keys;
    if (keys.size() == max_members_) refuse(fmt::format("has an object with more than {} members.", keys.size()));
    keys.push_back(std::move(name));
    return true;
  }

  bool end_object() {
    Level level = close();
    return add(make_object(level.keys, level.values));
  }

  // The library's message starts with its own error code, and ends with as much of the text as it last read.
  bool parse_error(size_t, const std::string&, const Json::exception& error) {
    const std::string_view message = error.what();
    refuse(fmt::format("is not valid JSON: {}", message.substr(message.find(' ') + 1, 300)));
  }

  Json result() { return std::move(open_.front().values.front()); }

 private:
  struct Level {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (open_.size() > max_depth_) refuse(fmt::format("is nested more than {} deep.", max_depth_));
    open_.emplace_back();
    return true;
  }

  Level close() {
    Level level = std::move(open_.back());
    open_.pop_back();
    return level;
  }

  [[noreturn]] void refuse(std::string_view fault) const { throw RequestError(fmt::format("{} {}", what_, fault)); }

  std::string_view what_;
  size_t max_depth_;
  size_t max_members_;
  std::vector<Level> open_{1};  // the first receives the whole
};

}  // namespace

Json parse_json_tree(std::string_view text, std::string_view what, size_t max_depth, size_t max_members) {
  Builder builder(what, max_depth, max_members);
  Json::sax_parse(text, &builder);
  return builder.result();
}

}  // namespace quire
