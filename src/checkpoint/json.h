#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quire::checkpoint {

// A JSON value that knows where it came from, so that each complaint names the file and the key. An absent value
// reads as null, and null as an empty object or array.
class Json {
 public:
  Json() = default;

  // Both want an object. `read` also takes what Python writes, in which NaN and Infinity become strings.
  static Json parse(std::string_view text, std::string source, bool unique_keys = false);
  static Json read(const std::filesystem::path& path);

  explicit operator bool() const;  // not null
  bool empty() const;
  bool is_array() const;
  bool is_string() const;
  bool has(std::string_view key) const;  // even if its value is null

  Json operator[](std::string_view key) const;
  std::vector<Json> items() const;
  std::vector<std::pair<std::string, Json>> members() const;  // sorted by key

  // Each fails on another type, and on null unless it has a fallback.
  int64_t integer(int64_t lowest, int64_t highest) const;
  double number() const;
  std::string string() const;
  std::string string(std::string_view fallback) const;
  bool boolean(bool fallback) const;

  // "FILE: KEY must be `expected`, but is VALUE"
  [[noreturn]] void reject(std::string_view expected) const;
  // "FILE: KEY = VALUE is not supported: `supported`"
  [[noreturn]] void refuse(std::string_view supported) const;

 private:
  Json child(const nlohmann::json* value, std::string path) const;
  std::string text() const;

  std::shared_ptr<const nlohmann::json> value_;  // shares the whole document
  std::string source_;
  std::string path_;
};

// A configuration file under a patch from the command line, whose keys replace the file's.
struct PatchedJson {
  Json file;
  Json patch;

  bool has(std::string_view key) const { return patch.has(key) || file.has(key); }
  Json operator[](std::string_view key) const { return patch.has(key) ? patch[key] : file[key]; }
};

PatchedJson read_config_json(const std::filesystem::path& folder, std::string_view hf_overrides);

}  // namespace quire::checkpoint
