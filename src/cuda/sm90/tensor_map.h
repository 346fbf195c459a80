#pragma once

#include <cudaTypedefs.h>

#include <cstdint>

#include "cuda/runtime.h"

namespace quire::cuda::sm90 {

// Describes a matrix to the copy engine; `row_bytes` is a multiple of 16. A box is `box_rows` rows of 128 bytes, which
// arrive swizzled, with zeros for what lies outside the matrix. `copy_box` then counts columns in bytes.
inline CUtensorMap map_matrix(const void* base, int64_t rows, int64_t row_bytes, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "opening the driver");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t size[] = {static_cast<cuuint64_t>(row_bytes), static_cast<cuuint64_t>(rows)};
  const cuuint32_t box[] = {128, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(base), size, size, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(static_cast<cudaError_t>(status), "describing a matrix to the copy engine");
  return map;
}

}  // namespace quire::cuda::sm90
