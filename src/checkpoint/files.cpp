#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "checkpoint/json.h"

namespace quire::checkpoint {
namespace {

// The best first.
std::span<const char* const> weight_entries(LoadFormat format) {
  static constexpr std::array kAll = {kIndexFile, kWeightsFile, kTorchIndexFile, kTorchFile};
  if (format == LoadFormat::any) return kAll;
  return std::span(kAll).subspan(format == LoadFormat::torch ? 2 : 0, 2);
}

const char* usual_weights(LoadFormat format) { return format == LoadFormat::torch ? kTorchFile : kWeightsFile; }

}  // namespace

File::File(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to("open");
}

File::~File() { ::close(descriptor_); }

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_to("examine");
  return status.st_size;
}

size_t File::read(std::span<char> buffer) const {
  const ssize_t count = TEMP_FAILURE_RETRY(::read(descriptor_, buffer.data(), buffer.size()));
  if (count < 0) fail_to("read");
  return count;
}

void File::write(std::string_view data) const {
  while (!data.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor_, data.data(), data.size()));
    if (count < 0) fail_to("write");
    data.remove_prefix(count);
  }
}

void File::fail_to(std::string_view action) const {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path_.string(), reason);
}

bool is_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

std::string read_file(const std::filesystem::path& path) {
  const File file(path, O_RDONLY);
  std::string text;
  std::array<char, 16384> buffer;
  while (const size_t count = file.read(buffer)) text.append(buffer.data(), count);
  return text;
}

std::vector<std::string> list_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    names.push_back(entry.path().filename().string());
  }
  if (error) fail("cannot open the folder {}: {}", folder.string(), error.message());
  std::ranges::sort(names);
  return names;
}

bool is_inner_path(std::string_view name) {
  const std::string framed = fmt::format("/{}/", name);
  const auto has = [&](std::string_view part) { return framed.find(part) != std::string::npos; };
  return !has("//") && !has("/./") && !has("/../") && std::ranges::none_of(name, [](uint8_t c) { return c < ' '; });
}

std::map<std::string, std::vector<std::string>> read_index(const std::filesystem::path& path) {
  const Json map = Json::parse(read_file(path), path.string(), true)["weight_map"];
  if (map.empty()) map.reject("an object that gives each tensor's file");
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, value] : map.members()) {
    const std::string file = value.string();
    if (!is_inner_path(file)) value.reject("a file inside the model's folder");
    shards[file].push_back(tensor);
  }
  return shards;
}

std::string choose_weights(std::span<const std::string> files, LoadFormat format) {
  for (const char* name : weight_entries(format)) {
    if (std::ranges::find(files, name) != files.end()) return name;
  }
  return {};
}

std::string find_weights(const std::filesystem::path& folder, LoadFormat format) {
  for (const char* name : weight_entries(format)) {
    if (is_file(folder / name)) return name;
  }
  return {};
}

std::vector<std::string> weight_files(const std::filesystem::path& folder, LoadFormat format) {
  const std::string entry = find_weights(folder, format);
  if (!is_index(entry)) return {entry.empty() ? usual_weights(format) : entry};
  std::vector<std::string> names;
  for (const auto& shard : read_index(folder / entry)) names.push_back(shard.first);
  return names;
}

bool holds_tokenizer(const std::filesystem::path& folder) {
  const auto holds = [&](const char* name) { return is_file(folder / name); };
  return holds(kTokenizerFile) || std::ranges::all_of(kVocabularyFiles, holds);
}

void refuse_weights(std::string_view model, LoadFormat format, std::span<const std::string> files) {
  const std::string other = choose_weights(files, LoadFormat::any);
  if (other.empty() || !choose_weights(files, format).empty()) refuse_contents(model, usual_weights(format), files);
  fail("{} has no {}, and --load-format rules out its {}", model, usual_weights(format), other);
}

void refuse_contents(std::string_view model, std::string_view wanted, std::span<const std::string> files) {
  struct Format {
    std::string_view prefix, suffix, reason;
  };
  constexpr Format kFormats[] = {
      {"adapter_model.", "", "is a LoRA adapter, not a whole model"},
      {"model-", ".safetensors", "is a shard, which needs model.safetensors.index.json"},
      {"consolidated", ".safetensors", "is in Mistral's own format, which is not supported"},
      {"pytorch_model-", ".bin", "is a shard, which needs pytorch_model.bin.index.json"},
      {"", ".pth", "is not supported: save the model with Transformers"},
      {"", ".pt", "is not supported: save the model with Transformers"},
      {"", ".gguf", "is GGUF, which is not supported: use the safetensors release of the model"},
      {"", ".onnx", "is ONNX, which is not supported: use the safetensors release of the model"},
      {"", ".safetensors", "has another name, and no index lists it"},
  };
  if (choose_weights(files, LoadFormat::any).empty()) {
    for (const Format& format : kFormats) {
      for (const std::string& file : files) {
        if (file.starts_with(format.prefix) && file.ends_with(format.suffix)) {
          fail("{} has no {}; its {} {}", model, wanted, file, format.reason);
        }
      }
    }
  }
  fail("{} has no {}", model, wanted);
}

}  // namespace quire::checkpoint
