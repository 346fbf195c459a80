#include "checkpoint/json.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <set>

#include "base/error.h"
#include "checkpoint/files.h"

namespace quire::checkpoint {
namespace {

constexpr int kMaxDepth = 64;
constexpr size_t kMaxShown = 80;

// Finds what nlohmann's parser lets through: a repeated key, and nesting that would overflow the stack later.
class Validator {
 public:
  Validator(std::string_view source, bool unique_keys) : source_(source), unique_keys_(unique_keys) {}

  bool start_object(size_t) { return open(); }
  bool start_array(size_t) { return open(); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    if (unique_keys_ && !keys_.back().insert(name).second) fail("{} has the key {} twice", source_, name);
    return true;
  }

  bool parse_error(size_t, const std::string&, const std::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.parse_error.101] ..."
    fail("{} is not valid JSON: {}", source_, message.substr(message.find(' ') + 1, 200));
  }

  static bool null() { return true; }
  static bool boolean(bool) { return true; }
  static bool number_integer(int64_t) { return true; }
  static bool number_unsigned(uint64_t) { return true; }
  static bool number_float(double, const std::string&) { return true; }
  static bool string(const std::string&) { return true; }
  static bool binary(const nlohmann::json::binary_t&) { return true; }

 private:
  bool open() {
    if (keys_.size() == kMaxDepth) fail("{} nests more than {} levels deep", source_, kMaxDepth);
    keys_.emplace_back();
    return true;
  }

  bool close() {
    keys_.pop_back();
    return true;
  }

  std::string_view source_;
  bool unique_keys_;
  std::vector<std::set<std::string>> keys_;  // of each open object or array
};

std::string quote_non_finite(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    size_t length = in_string && text.front() == '\\' ? 2 : 1;
    if (text.front() == '"') in_string = !in_string;
    std::string_view quote;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (in_string || !text.starts_with(word)) continue;
      length = word.size();
      quote = "\"";
    }
    result.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(std::min(length, text.size()));
  }
  return result;
}

}  // namespace

Json Json::parse(std::string_view text, std::string source, bool unique_keys) {
  // nlohmann would take it for the end of the text.
  if (text.find('\0') != std::string_view::npos) fail("{} is not valid JSON: it has a zero byte", source);
  Validator validator(source, unique_keys);
  nlohmann::json::sax_parse(text, &validator);
  Json json;
  json.value_ = std::make_shared<nlohmann::json>(nlohmann::json::parse(text));
  json.source_ = std::move(source);
  if (!json.value_->is_object()) fail("{} must be a JSON object, but is {}", json.source_, json.text());
  return json;
}

Json Json::read(const std::filesystem::path& path) { return parse(quote_non_finite(read_file(path)), path.string()); }

Json::operator bool() const { return value_ && !value_->is_null(); }
bool Json::empty() const { return !value_ || value_->empty(); }
bool Json::is_array() const { return value_ && value_->is_array(); }
bool Json::is_string() const { return value_ && value_->is_string(); }
bool Json::has(std::string_view key) const { return (*this)[key].value_.get() != nullptr; }

Json Json::child(const nlohmann::json* value, std::string path) const {
  Json json;
  json.value_ = {value_, value};
  json.source_ = source_;
  json.path_ = std::move(path);
  return json;
}

Json Json::operator[](std::string_view key) const {
  const nlohmann::json* member = nullptr;
  if (*this) {
    if (!value_->is_object()) reject("an object");
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return child(member, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key));
}

std::vector<Json> Json::items() const {
  if (!*this) return {};
  if (!value_->is_array()) reject("a list");
  std::vector<Json> items;
  for (const auto& item : *value_) items.push_back(child(&item, fmt::format("{}[{}]", path_, items.size())));
  return items;
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  if (!*this) return {};
  if (!value_->is_object()) reject("an object");
  std::vector<std::pair<std::string, Json>> members;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    members.emplace_back(member.key(), (*this)[member.key()]);
  }
  return members;
}

int64_t Json::integer(int64_t lowest, int64_t highest) const {
  // Some files write a count as 4096.0. The bound keeps the conversion defined.
  if (*this && value_->is_number()) {
    const auto real = value_->get<double>();
    if (real == std::trunc(real) && std::abs(real) < 0x1p63) {
      const auto value = value_->get<int64_t>();
      if (value >= lowest && value <= highest) return value;
    }
  }
  reject(fmt::format("a whole number from {} to {}", lowest, highest));
}

double Json::number() const {
  if (!*this || !value_->is_number()) reject("a number");
  return value_->get<double>();
}

std::string Json::string() const {
  if (!*this || !value_->is_string()) reject("a string");
  return value_->get<std::string>();
}

std::string Json::string(std::string_view fallback) const { return *this ? string() : std::string(fallback); }

bool Json::boolean(bool fallback) const {
  if (!*this) return fallback;
  if (!value_->is_boolean()) reject("true or false");
  return value_->get<bool>();
}

std::string Json::text() const {
  if (!value_) return "absent";
  const std::string text = value_->dump(-1, ' ', true);
  return text.size() > kMaxShown ? text.substr(0, kMaxShown) + "..." : text;
}

void Json::reject(std::string_view expected) const {
  fail("{}: {} must be {}, but is {}", source_, path_, expected, text());
}

void Json::refuse(std::string_view supported) const {
  fail("{}: {} = {} is not supported: {}", source_, path_, text(), supported);
}

PatchedJson read_config_json(const std::filesystem::path& folder, std::string_view hf_overrides) {
  if (!is_file(folder / kConfigFile)) refuse_contents(folder.string(), kConfigFile, list_folder(folder));
  return {Json::read(folder / kConfigFile),
          hf_overrides.empty() ? Json() : Json::parse(hf_overrides, "--hf-overrides")};
}

}  // namespace quire::checkpoint
