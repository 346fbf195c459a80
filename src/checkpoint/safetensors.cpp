#include "checkpoint/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <tuple>

#include "base/error.h"
#include "checkpoint/json.h"

namespace quire {
namespace {

using checkpoint::Json;

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

int bits_of(const Json& dtype) {
  constexpr std::pair<std::string_view, int> kTypes[] = {
      {"BF16", 16},   {"F16", 16},        {"F32", 32},        {"F64", 64}, {"F8_E4M3", 8}, {"F8_E5M2", 8},
      {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F4", 4},   {"F6_E2M3", 6}, {"F6_E3M2", 6},
      {"C64", 64},    {"BOOL", 8},        {"I8", 8},          {"I16", 16}, {"I32", 32},    {"I64", 64},
      {"U8", 8},      {"U16", 16},        {"U32", 32},        {"U64", 64},
  };
  const std::string name = dtype.string();
  for (const auto& [known, bits] : kTypes) {
    if (name == known) return bits;
  }
  dtype.reject("a safetensors type");
}

Shape read_shape(const Json& entry) {
  const Json list = entry["shape"];
  if (!list.is_array()) list.reject("a list");
  Shape shape;
  for (const Json& size : list.items()) shape.push_back(size.integer(0, kLargest));
  return shape;
}

int64_t byte_count(const Json& entry, const Shape& shape) {
  // Zeros are left out of the product, so that no part of an empty tensor's shape can overflow later either.
  int64_t bits = bits_of(entry["dtype"]);
  for (const int64_t size : shape) {
    if (size != 0 && __builtin_mul_overflow(bits, size, &bits)) entry["shape"].reject("small enough to address");
  }
  if (std::ranges::count(shape, 0) > 0) return 0;
  if (bits % 8 != 0) entry["shape"].reject("a whole number of bytes");
  return bits / 8;
}

Json read_header(const std::string& name, std::string_view file, uint64_t length) {
  if (length > kMaxHeaderBytes) fail("{} is not a safetensors file: its header would have {} bytes", name, length);
  if (length > file.size() - kLengthBytes) fail("{} is cut short, inside its header: download it again", name);
  const std::string_view header = file.substr(kLengthBytes, length);
  if (!header.starts_with('{')) fail("{} is not a safetensors file: its header does not start with {{", name);
  return Json::parse(header, name, true);
}

}  // namespace

TensorFile read_safetensors(const std::filesystem::path& path) {
  const std::string name = path.string();
  TensorFile file;
  const std::string_view mapped = file.map(path);
  uint64_t length = 0;
  std::memcpy(&length, mapped.data(), sizeof length);
  const Json header = read_header(name, mapped, length);
  const auto* data = reinterpret_cast<const std::byte*>(mapped.data()) + kLengthBytes + length;
  const int64_t data_bytes = std::ssize(mapped) - kLengthBytes - static_cast<int64_t>(length);

  std::vector<std::tuple<int64_t, int64_t, std::string>> ranges;
  for (const auto& [key, entry] : header.members()) {
    if (key == "__metadata__") {
      for (const auto& member : entry.members()) member.second.string();
      continue;
    }
    Shape shape = read_shape(entry);
    const int64_t bytes = byte_count(entry, shape);
    const std::vector<Json> offsets = entry["data_offsets"].items();
    if (offsets.size() != 2) entry["data_offsets"].reject("a list of two offsets");
    const int64_t begin = offsets[0].integer(0, kLargest);
    const int64_t end = offsets[1].integer(begin, kLargest);
    if (end - begin != bytes) {
      fail("{}: {} has {} bytes, but its type and shape {} need {}", name, key, end - begin, shape, bytes);
    }
    if (end > data_bytes) {
      fail("{} is cut short: it has {} bytes of data, and {} ends at {}; download it again", name, data_bytes, key,
           end);
    }
    ranges.emplace_back(begin, end, key);
    file.tensors[key] = {entry["dtype"].string(), std::move(shape), data + begin};
  }

  std::ranges::sort(ranges);
  int64_t covered = 0;
  for (const auto& [begin, end, key] : ranges) {
    if (begin < covered) fail("{}: {} overlaps another tensor", name, key);
    if (begin > covered) fail("{} has a gap of {} bytes before {}", name, begin - covered, key);
    covered = end;
  }
  if (covered != data_bytes) fail("{} has {} bytes after its last tensor", name, data_bytes - covered);
  return file;
}

}  // namespace quire
