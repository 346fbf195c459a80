#pragma once

#include <vector>

#include "selftest/linear_layer.h"

// Inputs and gated FP8 weights whose activated values all lie clear of FP8's rounding ties. Every correct kernel then
// rounds them to the same codes, so a second product with FP8 inputs needs no more tolerance than any other.
//
// All codes are small integers, whose sums even FP8 tensor cores keep exactly. No two inputs share a channel, so the
// weights that one of them meets can be drawn again without changing another's values.
namespace quire::test {

// Each channel is nonzero in exactly one row. Every FP8 input format holds the rows' ratios exactly.
Matrix disjoint_inputs(Random& random, int width, DType dtype);

// One expert's gates, and then its multipliers.
struct ClearWeights {
  // `in` is `disjoint_inputs` as the product sees them. `next` is the input format of the second product.
  ClearWeights(Random& random, const Matrix& in, int width, WeightFormat format, DType dtype, ActFormat next);

  Matrix codes;
  std::vector<float> scales;  // by row; a half's are equal unless the format is by channel
};

}  // namespace quire::test
