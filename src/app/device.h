#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "backend/backend.h"

// From --device and --kernel-tier to a back end, for every command. An empty tier is the best that the device can run.
namespace quire {

enum class Device : uint8_t { automatic, cuda, cpu };

// The device that the two ask for together. Throws Error if they contradict each other.
Device device_for(Device device, std::optional<KernelTier> tier);

// Throws Error with the reason if this machine cannot run that. The CPU is batch-invariant unasked.
std::unique_ptr<Backend> open_backend(Device device, std::optional<KernelTier> tier, bool batch_invariant = false);

}  // namespace quire
