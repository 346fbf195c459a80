#pragma once

#include <array>
#include <functional>

// The ways in which the dense product can be laid out on the GPU. None changes a result.
namespace quire::cuda::sm90 {

inline constexpr int kChunkBytes = 128;  // of each row: what the copy engine swizzles

struct DenseTile {
  int tokens;   // 64 for each warpgroup
  int outputs;  // a multiple of 32 if gated
};

// clang-format off
inline constexpr auto kDenseTiles = std::to_array<DenseTile>({
    {64, 16}, {64, 32}, {64, 48}, {64, 64}, {64, 128},
    {128, 32}, {128, 48}, {128, 64}, {128, 96}, {128, 128}, {128, 160}, {128, 192}, {128, 224}, {128, 256}});
// clang-format on

struct DensePlan {
  int tile = 0;   // in kDenseTiles
  int depth = 1;  // chunks in a step, a power of two; 1 unless rows are whole chunks
  int ring_bytes = 0;
  // A cluster's blocks take neighbouring tiles, and fetch once what they have in common.
  int cluster_tokens = 1;   // or 2
  int cluster_outputs = 1;  // a power of two
  int clusters = 0;
  int window = 32;  // steps of weights in flight
  int lead = 0;     // the next kernel may start this many steps before the last is fetched
};

// Changes the plan for a matrix. `ring_bytes` and `clusters` follow from the rest.
using PlanAdjuster = std::function<void(int outputs, int inputs, DensePlan& plan)>;

}  // namespace quire::cuda::sm90
