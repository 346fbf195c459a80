#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/load_format.h"

// The files of a model's folder, for both the reader and the downloader.
namespace quire::checkpoint {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";
inline constexpr const char* kTorchFile = "pytorch_model.bin";
inline constexpr const char* kTorchIndexFile = "pytorch_model.bin.index.json";
inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr std::array kVocabularyFiles = {"vocab.json", "merges.txt"};  // the older form of a tokenizer

// An open file descriptor.
class File {
 public:
  File(std::filesystem::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  int64_t size() const;
  size_t read(std::span<char> buffer) const;  // 0 at the end
  void write(std::string_view data) const;

  // "cannot `action` PATH: " and the text of errno.
  [[noreturn]] void fail_to(std::string_view action) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

// Follows links; false for whatever cannot be examined.
bool is_file(const std::filesystem::path& path);
std::string read_file(const std::filesystem::path& path);
std::vector<std::string> list_folder(const std::filesystem::path& folder);

// Whether `name`, joined to a folder, stays inside it.
bool is_inner_path(std::string_view name);

// Each shard's file name, with the tensors that the index places in it.
std::map<std::string, std::vector<std::string>> read_index(const std::filesystem::path& path);

// The file through which the weights are read, an index or the only one. Empty if there is none in that format.
std::string choose_weights(std::span<const std::string> files, LoadFormat format);
std::string find_weights(const std::filesystem::path& folder, LoadFormat format);
inline bool is_index(std::string_view name) { return name.ends_with(".index.json"); }

// The files that hold the folder's weights, as far as it tells. They need not be there.
std::vector<std::string> weight_files(const std::filesystem::path& folder, LoadFormat format);

bool holds_tokenizer(const std::filesystem::path& folder);

// Says why `files` hold no weights in that format.
[[noreturn]] void refuse_weights(std::string_view model, LoadFormat format, std::span<const std::string> files);

// Says that `model` lacks `wanted`, and which other format its `files` are in.
[[noreturn]] void refuse_contents(std::string_view model, std::string_view wanted, std::span<const std::string> files);

}  // namespace quire::checkpoint
