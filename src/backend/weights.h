#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backend/integers.h"
#include "backend/memory.h"
#include "base/tensor.h"

// Formats of weights and activations, and how a layer gets its kernel.
namespace quire {

// Every scale multiplies on dequantization: real = stored * scale.
enum class WeightFormat : uint8_t { wide, fp8_tensor, fp8_channel, fp8_block, int4, int8 };

// 0 for floating-point weights.
constexpr int integer_bits(WeightFormat format) {
  return format == WeightFormat::int4 ? 4 : format == WeightFormat::int8 ? 8 : 0;
}

// The side of fp8_block's squares, and the length of fp8_group's runs. The last of either may be cut short.
inline constexpr int kScaleGroup = 128;

// What a consumer wants its producer to write.
struct ActFormat {
  enum Kind : uint8_t {
    wide,        // the model's type
    fp8_static,  // E4M3 of x / scale
    fp8_token,   // E4M3 of x / s, where s = max(largest |x| of the row, kMinAmax) / 448; a NaN does not count in s
    fp8_group,   // the same, with an s for each run of kScaleGroup channels
  };
  Kind kind = wide;
  float scale = 1;  // fp8_static only
};

inline constexpr float kMinAmax = 1e-12F;  // keeps a scale above zero for a row of zeros

// [tokens, width]. A producer fills `values`, and `scales` for fp8_token and fp8_group.
struct Activation {
  Tensor values;
  float* scales = nullptr;  // [tokens], or [tokens, ceil(width / kScaleGroup)]
  // Room for the same shape in the model's type, given whenever the format is not `wide`. A producer that cannot
  // quantize in one pass goes through it. Its contents are unspecified afterwards.
  Tensor wide;
  ActFormat format;
};

inline constexpr int kMaxExperts = 4096;

// y = x W^T with W of [outputs, inputs], described without its weights.
struct LayerDesc {
  int64_t outputs = 0;
  int64_t inputs = 0;
  DType dtype = DType::bf16;  // the model's type: of wide weights and inputs, and of the output
  WeightFormat weights = WeightFormat::wide;
  ActFormat input;     // what the checkpoint asks for; wide if the weights are, and for FP8 weights alone
  bool gated = false;  // for `gated_linear`: the first half of the outputs is the gate
  // Of integer weights, whose `input` is wide.
  Groups groups;
  Int8Input int8_input;
  // If not 0, the layer is for the op `experts`. It has this many matrices of the shape and format above.
  int experts = 0;
};

struct Choice {
  LayerDesc layer;
  // What the kernel takes. It is `layer.input` or, where the device has no kernel for that, something more exact:
  // fp8_group or wide.
  ActFormat input;
  int64_t bytes = 0;   // about what `pack` will allocate, perhaps less a bias
  std::string kernel;  // for the log
};

// One logical matrix in host memory, not necessarily aligned. It is either E4M3 with its scales, or any wider
// floating-point type, which `pack` converts: to the model's type, or for fp8_channel to E4M3 with each row scaled as
// ActFormat::fp8_token scales one.
struct WeightPart {
  Tensor values;
  std::vector<float> scales;  // E4M3 only: one, one a row, or [ceil(rows / 128), ceil(cols / 128)] for fp8_block
  Tensor bias;                // [1, rows] of any wide type, or empty
  IntegerMatrix integers;     // in place of `values` and `scales`

  int64_t outputs() const { return integers ? integers.outputs : values.rows; }
};

// The matrices that are fused into one layer, in order of output. Each keeps its own scales, and its blocks start at
// its own first row. In an fp8_channel layer a part may have a single scale. Integer parts have the same order of
// inputs, and some may be symmetric in a layer with zero points. Experts follow each other, and each has whole parts
// and its own order of inputs.
using WeightShard = std::span<const WeightPart>;

// The layout of the buffers is the back end's own business.
struct PackedWeight {
  Choice choice;
  Buffer values;
  Buffer scales;
  Buffer bias;
  bool one_scale = false;  // all of `scales` are the same
  Buffer zeros;
  Buffer order;
};

}  // namespace quire
