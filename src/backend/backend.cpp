#include "backend/backend.h"

#include <algorithm>
#include <vector>

namespace quire {

std::string_view format_as(KernelTier tier) {
  switch (tier) {
    case KernelTier::cpu: return "cpu";
    case KernelTier::sm80: return "sm80";
    case KernelTier::sm90: return "sm90";
  }
  return "unknown";
}

void Backend::gated_linear(const GatedLinearArgs& args) {
  linear({.in = args.in, .weight = args.weight, .out = args.scratch});
  silu_mul({.in = args.scratch, .out = args.out});
}

Buffer Backend::zeroed(int64_t bytes) {
  Buffer buffer = allocate(bytes);
  fill(buffer.data(), 0, bytes);
  return buffer;
}

void Backend::upload_as(const Tensor& device, const Tensor& host) {
  if (host.dtype == device.dtype) return upload(device.data, host.data, host.bytes());

  const int64_t piece = std::min<int64_t>(host.count(), 1 << 20);
  std::vector<float> floats(piece);
  std::vector<std::byte> converted(piece * size_of(device.dtype));
  for (int64_t done = 0; done < host.count(); done += piece) {
    const int64_t count = std::min(piece, host.count() - done);
    const std::span values(floats.data(), count);
    to_floats(host.as<std::byte>() + done * size_of(host.dtype), host.dtype, values);
    from_floats(values, device.dtype, converted.data());
    upload(device.as<std::byte>() + done * size_of(device.dtype), converted.data(), count * size_of(device.dtype));
  }
}

}  // namespace quire
