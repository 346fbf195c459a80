#include "checkpoint/torch/state_dict.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "checkpoint/torch/pickle.h"

namespace quire::checkpoint {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;

constexpr size_t kMostTensors = 1 << 17;
constexpr size_t kMostDimensions = 16;
constexpr std::string_view kParameter = "torch._utils._rebuild_parameter";
constexpr std::string_view kTensor = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kTensorWithType = "torch._utils._rebuild_tensor_v3";

struct Type {
  std::string_view global, dtype;
  int64_t width;
};

// The older types have a class of storage. The newer ones are named beside an untyped storage.
constexpr Type kTypes[] = {
    {"torch.BFloat16Storage", "BF16", 2},
    {"torch.HalfStorage", "F16", 2},
    {"torch.FloatStorage", "F32", 4},
    {"torch.DoubleStorage", "F64", 8},
    {"torch.BoolStorage", "BOOL", 1},
    {"torch.ByteStorage", "U8", 1},
    {"torch.CharStorage", "I8", 1},
    {"torch.ShortStorage", "I16", 2},
    {"torch.IntStorage", "I32", 4},
    {"torch.LongStorage", "I64", 8},
    {"torch.storage.UntypedStorage", "U8", 1},
    {"torch.float8_e4m3fn", "F8_E4M3", 1},
    {"torch.float8_e4m3fnuz", "F8_E4M3FNUZ", 1},
    {"torch.float8_e5m2", "F8_E5M2", 1},
};

const Type* find_type(std::string_view global) {
  const Type* found = std::ranges::find(kTypes, global, &Type::global);
  return found == std::end(kTypes) ? nullptr : found;
}

bool is_allowed(std::string_view global) {
  return global == kParameter || global == kTensor || global == kTensorWithType || find_type(global) != nullptr;
}

bool calls(const Value& value, std::string_view callee) { return value.kind == Kind::call && value.text == callee; }

// Reads one entry of the dict.
class TensorReader {
 public:
  explicit TensorReader(const std::string& name) { tensor_.name = name; }

  TorchTensor read(const Value& entry) && {
    const Value& call = calls(entry, kParameter) && !entry.items.empty() ? *entry.items[0] : entry;
    const bool has_type = calls(call, kTensorWithType);
    if (!has_type && !calls(call, kTensor)) fail("its entry {:?} is not a tensor", tensor_.name);
    // The storage, offset, shape, strides, requires_grad, hooks and perhaps the type. Flags may follow.
    const auto& arguments = call.items;
    const size_t expected = has_type ? 7 : 6;
    require(arguments.size() >= expected, "lacks arguments");
    require(arguments.size() == expected, "is a negated or conjugated view, which is not supported");

    const Type& stored = read_storage(*arguments[0]);
    const Type& type = has_type ? read_type(*arguments[6]) : stored;
    tensor_.dtype = type.dtype;
    tensor_.width = type.width;
    tensor_.offset = read_size(*arguments[1]);
    tensor_.shape = read_sizes(*arguments[2]);
    tensor_.strides = read_sizes(*arguments[3]);
    require(tensor_.shape.size() == tensor_.strides.size(), "lacks a stride for each dimension");
    measure();
    return std::move(tensor_);
  }

 private:
  void require(bool condition, std::string_view fault) const {
    if (!condition) fail("its tensor {:?} {}", tensor_.name, fault);
  }

  int64_t multiply(int64_t a, int64_t b) const {
    require(!__builtin_mul_overflow(a, b, &a), "is too large to address");
    return a;
  }

  int64_t read_size(const Value& value) const {
    require(value.kind == Kind::integer && value.number >= 0, "has a size, offset or stride that is not a count");
    return value.number;
  }

  Shape read_sizes(const Value& tuple) const {
    require(tuple.kind == Kind::tuple, "has a shape or strides that are not a tuple");
    require(tuple.items.size() <= kMostDimensions, "has too many dimensions");
    Shape sizes;
    for (const Value* item : tuple.items) sizes.push_back(read_size(*item));
    return sizes;
  }

  const Type& read_type(const Value& value) const {
    const Type* type = value.kind == Kind::global ? find_type(value.text) : nullptr;
    require(type != nullptr, "has no type");
    return *type;
  }

  // "storage", the type, the key, the device, the count and, in the older form, the storage that it is a part of.
  const Type& read_storage(const Value& id) {
    const auto& parts = id.items;
    require(id.kind == Kind::persistent && (parts.size() == 5 || parts.size() == 6) && parts[0]->text == "storage" &&
                parts[2]->kind == Kind::string,
            "has no storage");
    require(parts.size() == 5 || parts[5]->kind == Kind::none, "lies in a view of a storage, which is not supported");
    const Type& type = read_type(*parts[1]);
    const int64_t count = read_size(*parts[4]);
    tensor_.storage = {parts[2]->text, count, multiply(count, type.width)};
    return type;
  }

  void measure() {
    // Zeros are left out of the product, so that no part of an empty tensor's shape can overflow later either.
    int64_t bytes = tensor_.width;
    for (const int64_t size : tensor_.shape) bytes = multiply(bytes, std::max<int64_t>(size, 1));
    if (std::ranges::count(tensor_.shape, 0) > 0) return;
    tensor_.count = bytes / tensor_.width;

    const int64_t capacity = tensor_.storage.bytes / tensor_.width;
    int64_t room = capacity - tensor_.offset;
    for (size_t axis = 0; axis < tensor_.shape.size() && room > 0; ++axis) {
      room -= multiply(tensor_.shape[axis] - 1, tensor_.strides[axis]);
    }
    if (room <= 0) {
      fail("its tensor {:?}, with the offset {}, shape {} and strides {}, ends outside its storage of {} elements",
           tensor_.name, tensor_.offset, tensor_.shape, tensor_.strides, capacity);
    }
  }

  TorchTensor tensor_;
};

}  // namespace

std::vector<TorchTensor> read_state_dict(std::string_view& bytes) {
  const Pickle pickle(bytes, [](std::string_view global) { return is_allowed(global); });
  if (pickle.root().kind != Kind::dict) fail("it does not hold a dict of tensors");
  const auto& items = pickle.root().items;
  if (items.size() / 2 > kMostTensors) fail("it has {} entries; the most is {}", items.size() / 2, kMostTensors);
  std::vector<TorchTensor> tensors;
  for (size_t i = 0; i < items.size(); i += 2) {
    if (items[i]->kind != Kind::string) fail("its dict has a key that is not a string");
    tensors.push_back(TensorReader(items[i]->text).read(*items[i + 1]));
  }
  return tensors;
}

}  // namespace quire::checkpoint
