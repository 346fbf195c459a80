#include "checkpoint/torch_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "checkpoint/torch/cursor.h"
#include "checkpoint/torch/pickle.h"
#include "checkpoint/torch/state_dict.h"
#include "checkpoint/torch/zip.h"

namespace quire {
namespace {

using namespace checkpoint;
using Value = Pickle::Value;
using Kind = Value::Kind;

// Two pickles: torch's magic number, and the version 1001.
constexpr std::string_view kStreamStart =
    "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
    "\x80\x02M\xe9\x03.";

struct Contents {
  std::vector<TorchTensor> tensors;
  std::map<std::string, std::string_view, std::less<>> storages;  // by key
};

// One folder holds the pickle and a member for each storage.
Contents read_archive(std::string_view file) {
  const auto members = read_zip(file);
  const std::string_view first = members.empty() ? "" : members.begin()->first;
  const std::string folder(first.substr(0, first.find('/') + 1));
  if (const auto order = members.find(folder + "byteorder"); order != members.end() && order->second != "little") {
    fail("it is not little-endian");
  }
  const auto pickle = members.find(folder + "data.pkl");
  if (pickle == members.end()) fail("it is a zip archive with no data.pkl");
  std::string_view bytes = pickle->second;
  Contents contents{read_state_dict(bytes), {}};
  const std::string prefix = folder + "data/";
  for (const auto& [name, member] : members) {
    if (name.starts_with(prefix)) contents.storages.emplace(name.substr(prefix.size()), member);
  }
  return contents;
}

bool is_little_endian(const Value& machine) {
  for (size_t i = 0; machine.kind == Kind::dict && i < machine.items.size(); i += 2) {
    if (machine.items[i]->text == "little_endian") return machine.items[i + 1]->number == 1;
  }
  return false;
}

// Three pickles describe the machine, hold the state dict and list the keys. Each storage follows, after its count.
Contents read_stream(std::string_view file) {
  const auto no_global = [](std::string_view) { return false; };
  file.remove_prefix(kStreamStart.size());
  if (!is_little_endian(Pickle(file, no_global).root())) fail("it is not little-endian");
  Contents contents{read_state_dict(file), {}};
  std::map<std::string_view, const TorchStorage*> used;
  for (const TorchTensor& tensor : contents.tensors) used.emplace(tensor.storage.key, &tensor.storage);

  const Pickle keys(file, no_global);
  if (keys.root().kind != Kind::list) fail("it has no list of storages");
  Cursor data(file, "its tensors");
  for (const Value* key : keys.root().items) {
    const auto entry = used.extract(key->text);
    if (!entry) fail("it lists the storage {:?} twice, or for no tensor", key->text);
    const TorchStorage& storage = *entry.mapped();
    if (const auto count = data.read<int64_t>(); count != storage.count) {
      fail("its storage {:?} has {} elements, but its pickle says {}", storage.key, count, storage.count);
    }
    contents.storages[storage.key] = data.take(storage.bytes);
  }
  if (!data.rest().empty()) fail("it has {} bytes after its last tensor", data.rest().size());
  return contents;
}

Contents read_contents(std::string_view file) {
  if (file.starts_with(kZipStart)) return read_archive(file);
  if (file.starts_with(kStreamStart)) return read_stream(file);
  if (kStreamStart.starts_with(file)) fail("it is cut short, in its header: download it again");
  fail("it was not written by torch.save, or not with its default pickle protocol");
}

const std::byte* first_element(const TorchTensor& tensor, const Contents& contents) {
  const auto found = contents.storages.find(tensor.storage.key);
  if (found == contents.storages.end()) fail("it lacks the storage of its tensor {:?}", tensor.name);
  const std::string_view bytes = found->second;
  if (std::ssize(bytes) != tensor.storage.bytes) {
    fail("the storage of its tensor {:?} has {} bytes, not {}", tensor.name, bytes.size(), tensor.storage.bytes);
  }
  return reinterpret_cast<const std::byte*>(bytes.data()) + (tensor.count == 0 ? 0 : tensor.offset * tensor.width);
}

bool is_row_major(const TorchTensor& tensor) {
  int64_t step = 1;
  for (size_t axis = tensor.shape.size(); tensor.count > 0 && axis-- > 0; step *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != step) return false;
  }
  return true;
}

// Copies the part of a tensor that has its indices before `axis` fixed, and returns the end of the copy.
std::byte* gather(const TorchTensor& tensor, size_t axis, const std::byte* from, std::byte* to) {
  const bool is_last = axis + 1 == tensor.shape.size();
  for (int64_t i = 0; i < tensor.shape[axis]; ++i) {
    const std::byte* part = from + i * tensor.strides[axis] * tensor.width;
    to = is_last ? std::copy_n(part, tensor.width, to) : gather(tensor, axis + 1, part, to);
  }
  return to;
}

}  // namespace

void add_torch_tensors(std::string_view bytes, TensorFile& file) {
  const Contents contents = read_contents(bytes);
  // Views can repeat a few elements without end. Twice the file leaves room for tied tensors.
  int64_t room_for_copies = 2 * std::ssize(bytes);
  for (const TorchTensor& tensor : contents.tensors) {
    const std::byte* data = first_element(tensor, contents);
    if (!is_row_major(tensor)) {
      const int64_t size = tensor.count * tensor.width;
      if (size > room_for_copies) {
        fail("its tensor {:?}, with the shape {} and strides {}, is a view too large to copy: save it contiguous",
             tensor.name, tensor.shape, tensor.strides);
      }
      room_for_copies -= size;
      const auto copy = std::make_shared<std::vector<std::byte>>(size);
      gather(tensor, 0, std::exchange(data, copy->data()), copy->data());
      file.memory.push_back(copy);
    }
    if (!file.tensors.emplace(tensor.name, StoredTensor{std::string(tensor.dtype), tensor.shape, data}).second) {
      fail("it has the tensor {:?} twice", tensor.name);
    }
  }
}

TensorFile read_torch_file(const std::filesystem::path& path) {
  TensorFile file;
  const std::string_view bytes = file.map(path);
  try {
    add_torch_tensors(bytes, file);
  } catch (const Error& error) {
    fail("cannot load {}: {}", path.string(), error.what());
  }
  return file;
}

}  // namespace quire
