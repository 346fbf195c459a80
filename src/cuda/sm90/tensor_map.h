#pragma once

#include <cudaTypedefs.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/runtime.h"

// Matrices as the copy engine sees them. `row_bytes` is a multiple of 16. A box arrives as swizzled rows of 128 bytes,
// with zeros for what lies outside the matrix. Columns are counted in bytes.
namespace quire::cuda::sm90 {

inline constexpr int kBoxBytes = 128;

template <size_t kRank>
CUtensorMap map_bytes(const void* base, const std::array<int64_t, kRank>& sizes,
                      const std::array<int64_t, kRank - 1>& strides, const std::array<int, kRank>& box) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "opening the driver");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, kRank, const_cast<void*>(base),
             reinterpret_cast<const cuuint64_t*>(sizes.data()), reinterpret_cast<const cuuint64_t*>(strides.data()),
             reinterpret_cast<const cuuint32_t*>(box.data()), steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(static_cast<cudaError_t>(status), "describing a matrix to the copy engine");
  return map;
}

// For `copy_box`.
inline CUtensorMap map_matrix(const void* base, int64_t rows, int64_t row_bytes, int box_rows) {
  return map_bytes<2>(base, {row_bytes, rows}, {row_bytes}, {kBoxBytes, box_rows});
}

// For `share_box`. The matrix is `parts` of equal height, and a box takes its rows evenly from all of them, for one
// chunk after another. With a `depth` of one chunk, boxes are placed by column. With more they are placed by chunk, and
// rows must be whole chunks.
inline CUtensorMap map_chunks(const void* base, int64_t rows, int64_t row_bytes, int parts, int box_rows, int depth) {
  const int64_t columns = depth == 1 ? row_bytes : kBoxBytes;
  return map_bytes<4>(base, {columns, rows / parts, parts, row_bytes / columns},
                      {row_bytes, rows / parts * row_bytes, columns}, {kBoxBytes, box_rows / parts, parts, depth});
}

}  // namespace quire::cuda::sm90
