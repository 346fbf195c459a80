// The block-scaled FP8 product on Hopper. A block stays on its multiprocessor and takes item after item. In its first
// warpgroup, one thread has the copy engine fetch the operands and three warps fetch the scales. Each further warpgroup
// sums a group of inputs in the tensor cores, then scales the result and adds it to its float32 sums.
//
// Whatever lies past a matrix's edge, operand or scale, arrives as zero.
#include <utility>

#include "cuda/common/device.cuh"
#include "cuda/sm90/block_gemm.h"
#include "cuda/sm90/block_gemm_output.cuh"
#include "cuda/sm90/tensor_map.h"

namespace quire::cuda::sm90 {
namespace {

constexpr int kScaleThreads = kGroupThreads - kWarp;

struct GemmParams {
  CUtensorMap in;
  CUtensorMap weights;
  BlockGemm gemm;
  GemmPlan plan;
};

template <class T>
__device__ void fetch_operands(const GemmParams& params, const typename T::Shared& shared) {
  const auto ring = shared.step_ring();
  uint32_t passed = 0;
  for (int number = blockIdx.x; number < params.plan.items; number += gridDim.x) {
    const GemmItem<T> item(params.plan, number);
    const auto copy = [&](const CUtensorMap& map, int row, int offset, int step) {
#pragma unroll
      for (int group = 0; group < T::kDepth; ++group) {
        copy_box(ring.tile(passed + step) + group * T::kGroupBytes + offset, map,
                 ((item.first_step + step) * T::kDepth + group) * kGroupInputs, row, ring.full(passed + step));
      }
    };
    const auto fetch_weights = [&](int step) {
      ring.await_empty(passed + step);
      ring.full(passed + step).arrive_expecting(T::kStepBytes);
      copy(params.weights, item.first_output, T::kWeightsOffset, step);
    };
    // The first weights need not wait for the kernel before.
    const int early = passed == 0 ? min(item.steps, T::kStepSlots) : 0;
#pragma unroll 1
    for (int step = 0; step < early; ++step) fetch_weights(step);
    await_previous();
#pragma unroll 1
    for (int step = 0; step < item.steps; ++step) {
      if (step >= early) fetch_weights(step);
      copy(params.in, item.first_token, 0, step);
    }
    passed += item.steps;
  }
  let_next_start();
}

// One thread's share of `kRows` rows of a matrix of scales, all in one group.
template <int kRows>
class ScaleColumn {
 public:
  __device__ ScaleColumn(const float* matrix, int rows, int groups, int first_row, int group) {
    const int end = group < groups ? min(rows - first_row, kRows) : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values_[i] = row(i) < end ? __ldcg(matrix + ((first_row + row(i)) * groups + group)) : 0;
    }
  }

  __device__ void store(float* to) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (row(i) < kRows) to[row(i)] = values_[i];
    }
  }

 private:
  static constexpr int kStride = kScaleThreads / kSheetGroups;
  static constexpr int kCount = ceil_div(kRows, kStride);

  static __device__ int row(int i) { return i * kStride + threadIdx.x / kSheetGroups; }

  float values_[kCount];
};

// The scales' rows need not be aligned as the copy engine would want them.
template <class T>
__device__ void fetch_scales(const GemmParams& params, typename T::Shared& shared) {
  const BlockGemm& gemm = params.gemm;
  const auto ring = shared.sheet_ring();
  await_previous();
  uint32_t passed = 0;
  for (int number = blockIdx.x; number < params.plan.items; number += gridDim.x) {
    const GemmItem<T> item(params.plan, number);
#pragma unroll 1
    for (int step = 0; step < item.steps; step += T::kSheetSteps, ++passed) {
      const int group = (item.first_step + step) * T::kDepth + threadIdx.x % kSheetGroups;
      const ScaleColumn<T::kTokens> tokens(gemm.in_scales, gemm.tokens, params.plan.groups, item.first_token, group);
      const ScaleColumn<T::kOutputs / kScaleRows> weights(gemm.block_scales, gemm.outputs / kScaleRows,
                                                          params.plan.groups, item.first_output / kScaleRows, group);
      ring.await_empty(passed);
      auto& scales = shared.sheets[passed % T::kSheetSlots][threadIdx.x % kSheetGroups];
      tokens.store(scales.tokens);
      weights.store(scales.weights);
      ring.full(passed).arrive();
    }
  }
}

template <class T>
class Consumer {
 public:
  __device__ Consumer(const GemmParams& params, typename T::Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ void run() {
    const GemmPlan& plan = params_.plan;
    for (int number = blockIdx.x; number < plan.items; number += gridDim.x) {
      const GemmItem<T> item(plan, number);
      Sums sums = {};
      for (int step = 0; step < item.steps; step += T::kSheetSteps) {
        add_sheet(sums, min(item.steps - step, T::kSheetSteps));
      }
      auto* slots = static_cast<SplitSlot*>(params_.gemm.workspace);
      if (item.splits > 1 && !merge_splits(sums, slots, item, warp_)) continue;
      write_sums(sums, params_.gemm, item, warp_, shared_.patches[warp_]);
    }
  }

 private:
  using Sums = T::Sums;
  using Products = float[T::kDepth][T::kWidth / 8][4];

  __device__ void add_sheet(Sums& sums, int steps) {
    const auto ring = shared_.sheet_ring();
    ring.await_full(sheets_);
#pragma unroll 1
    for (int step = 0; step < steps; ++step)
      add_step(sums, &shared_.sheets[sheets_ % T::kSheetSlots][step * T::kDepth]);
    ring.empty(sheets_++).arrive();
  }

  __device__ void add_step(Sums& sums, const T::Scales* scales) {
    const auto ring = shared_.step_ring();
    ring.await_full(steps_);
#pragma unroll
    for (int column = 0; column < T::kColumns; column += T::kWidth) {
      Products products;
      start_products(products, ring.tile(steps_), column);

      Products factors;  // most are the same, and share a register
      each([&](int group, int i, int j) {
        factors[group][i][j] = scales[group].tokens[T::token(warp_, column / 8 + i, j)] *
                               scales[group].weights[T::weight_scale(warp_, column / 8 + i)];
      });

      await_products<0>();
#pragma unroll
      for (auto& group : products) pin(group);
      if (column + T::kWidth == T::kColumns) ring.release(steps_);
      each([&](int group, int i, int j) { sums[column / 8 + i][j] += products[group][i][j] * factors[group][i][j]; });
      pin(sums);  // frees the products' registers before the next are started
    }
    ++steps_;
  }

  __device__ void start_products(Products& products, uint32_t step, int column) const {
    constexpr int kProductInputs = 32;
    const int row = warp_ * kWarpRows / kProductRows * kProductRows;
    const uint64_t a = describe(step + (T::kSwapped ? T::kWeightsOffset : 0) + row * kGroupInputs, 0);
    const uint64_t b = describe(step + (T::kSwapped ? 0 : T::kWeightsOffset) + column * kGroupInputs, 0);
    begin_products();
#pragma unroll
    for (int group = 0; group < T::kDepth; ++group) {
#pragma unroll
      for (int input = 0; input < kGroupInputs; input += kProductInputs) {
        const int offset = (group * T::kGroupBytes + input) / 16;
        multiply_fp8<DType::e4m3, DType::e4m3>(products[group], a + offset, b + offset, input > 0);
      }
    }
    commit_products();
  }

  // For each element of Products.
  static __device__ void each(auto visit) {
#pragma unroll
    for (int group = 0; group < T::kDepth; ++group) {
#pragma unroll
      for (int i = 0; i < T::kWidth / 8; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) visit(group, i, j);
      }
    }
  }

  const GemmParams& params_;
  T::Shared& shared_;
  int warp_;
  uint32_t steps_ = 0;  // passed so far, in each ring
  uint32_t sheets_ = 0;
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1) block_gemm_kernel(const __grid_constant__ GemmParams params) {
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& shared = *reinterpret_cast<T::Shared*>(bytes);
  if (threadIdx.x == 0) {
    shared.step_ring().init(1, T::kWarps);
    shared.sheet_ring().init(kScaleThreads, T::kWarps * kWarp);
    publish_shared();
  }
  __syncthreads();

  const int warp = warp_number() - kGroupThreads / kWarp;
  if (warp < 0) {
    if constexpr (!T::kSwapped) give_registers<56>();
    if (threadIdx.x < kScaleThreads) fetch_scales<T>(params, shared);
    if (threadIdx.x == kScaleThreads) fetch_operands<T>(params, shared);
  } else {
    if constexpr (!T::kSwapped) take_registers<224>();
    await_previous();
    Consumer<T>(params, shared, warp).run();
  }
}

template <class T>
void launch_tiles(const BlockGemm& gemm, const GemmPlan& plan, int processors, cudaStream_t stream) {
  const GemmParams params{map_matrix(gemm.in, gemm.tokens, gemm.inputs, T::kTokens),
                          map_matrix(gemm.weights, gemm.outputs, gemm.inputs, T::kOutputs), gemm, plan};
  // Equal items are shared out evenly: a thin last wave could not keep the memory busy.
  const int blocks =
      plan.splits > 1 ? std::min(plan.items, processors) : ceil_div(plan.items, ceil_div(plan.items, processors));
  constexpr int kBytes = sizeof(typename T::Shared);
  allow_shared_bytes<block_gemm_kernel<T>, kBytes>();
  run("launching a block-scaled product", block_gemm_kernel<T>, {dim3(blocks), T::kThreads, kBytes, true}, stream,
      params);
}

template <size_t... kShapes>
constexpr auto launchers(std::index_sequence<kShapes...>) {
  return std::array{&launch_tiles<GemmTile<kShapes>>...};
}

}  // namespace

int64_t block_gemm_workspace(int processors) { return processors * int64_t{sizeof(SplitSlot)}; }

void launch(const BlockGemm& gemm, int processors, cudaStream_t stream) {
  if (gemm.tokens == 0) return;
  const GemmPlan plan = plan_gemm(gemm, processors);
  launchers(std::make_index_sequence<kGemmShapes.size()>()).at(plan.shape)(gemm, plan, processors, stream);
}

}  // namespace quire::cuda::sm90
