#include "text/json_tree.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <iterator>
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

// Gives the library the characters of a text, from which others may take some in between. An empty one is the end.
struct Cursor {
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = ptrdiff_t;
  using pointer = const char*;
  using reference = char;

  char operator*() const { return rest->front(); }
  bool operator==(const Cursor& /*end*/) const { return rest->empty(); }
  Cursor& operator++() {
    rest->remove_prefix(1);
    return *this;
  }

  std::string_view* rest = nullptr;
};

// Takes from the inside of a list each leading whole number that a comma and another number follow. A prompt of token
// ids is little else, and the library's lexer takes several times as long over them.
std::vector<uint32_t> take_ids(std::string_view& rest) {
  std::vector<uint32_t> ids;
  const char* const end = rest.data() + rest.size();
  for (;;) {
    uint32_t id = 0;
    auto [next, error] = std::from_chars(rest.data(), rest.data() + rest.size(), id);
    if (error != std::errc() || (rest[0] == '0' && next != rest.data() + 1) || next == end || *next != ',') return ids;
    next = std::find_if(next + 1, end, [](char letter) { return letter != ' '; });
    if (next == end || *next < '0' || *next > '9') return ids;
    ids.push_back(id);
    rest = {next, end};
  }
}

// The library's SAX interface.
class Builder {
 public:
  Builder(std::string_view text, bool hasty, std::string_view what, size_t max_depth, size_t max_members)
      : rest_(text), hasty_(hasty), what_(what), max_depth_(max_depth), max_members_(max_members) {}

  // False if a hasty parse failed: the library has not counted the ids, so it would misplace the fault.
  bool parse() { return Json::sax_parse(Cursor{&rest_}, Cursor{}, this); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t&) { return false; }

  bool start_object(size_t) { return open(); }
  bool end_array() { return add(std::move(close().values)); }

  // The library has read no further than the bracket.
  bool start_array(size_t) {
    open();
    const std::vector<uint32_t> ids = hasty_ ? take_ids(rest_) : std::vector<uint32_t>();
    if (ids.empty()) return true;
    Json::array_t& values = open_.back().values;
    values.reserve(ids.size() + 1);
    values.assign(ids.begin(), ids.end());
    return true;
  }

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
    if (hasty_) return false;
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

  std::string_view rest_;
  bool hasty_;
  std::string_view what_;
  size_t max_depth_;
  size_t max_members_;
  std::vector<Level> open_{1};  // the first receives the whole
};

}  // namespace

Json parse_json_tree(std::string_view text, std::string_view what, size_t max_depth, size_t max_members) {
  for (bool hasty = true;; hasty = false) {
    Builder builder(text, hasty, what, max_depth, max_members);
    if (builder.parse()) return builder.result();
  }
}

}  // namespace quire
