#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/ops.h"

// What simd/ provides for each instruction set, and the layouts that it works on. A kernel is one thread's piece of an
// op. It takes memory of any alignment.
namespace quire::cpu {

// Weights lie in panels of kPanel outputs, the last padded with zeros. A panel is [inputs, kPanel] for float32 and
// float16, and [inputs / 2, kPanel, 2] for bfloat16 and FP8. In a gated layer the first half of each panel is gates,
// and the second their multipliers.
inline constexpr int kPanel = 64;
inline constexpr int kTileRows = 6;                // of input, in registers at once
inline constexpr int kBlockRows = 44 * kTileRows;  // of input, in one PanelProduct
inline constexpr int kBlockInputs = 512;           // of a panel, kept in the core's cache while those rows pass

// A page holds, for each KV head, keys in panels as weights are, a token being an output, and then values as
// [block_tokens, head_size]. A block of less than kPanel tokens has one panel of its own width.
inline constexpr int kMinBlockTokens = 16;
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kKeyTile = kPanel;  // positions in one step of the running softmax
inline constexpr int kKeyRun = 512;      // positions summed on their own, so that a long context loses no small terms
inline constexpr int kQueryTile = 96;    // queries in one AttentionTask
inline constexpr int kMaxLanes = 16;     // floats in the widest vector

// Scales of input rows, by group of kScaleGroup inputs. A stride of 0 repeats a scale.
struct RowScales {
  const float* values = nullptr;
  int64_t row_stride = 0;
  int64_t group_stride = 0;
};

// Integer weights meet a row of input in runs: a group, or kScaleGroup inputs of a whole channel. A run stands for its
// stored numbers times its scale.
struct InputRun {
  float scale;
  float sum;  // of the stored numbers
};

// How a row's numbers are stored. The integer forms round each to a multiple of its run's scale.
enum class InputForm : uint8_t {
  floats,
  pairs,   // of int16. They hold INT8 exactly, and bfloat16 down to 2^-7 of the run's largest value
  digits,  // [inputs / 4, kDigits, 4] signed bytes, lowest digit first. They hold float16 down to 2^-6 of it
};
inline constexpr int kDigits = 3;
inline constexpr int kDigitBits = 6;

// A panel of integers is [inputs / P, kPanel] words of P codes, with its inputs in the order of their groups. Zero
// points are signed: the stored ones less the middle code. So are codes, unless they meet digits.
struct IntegerPanel {
  InputForm form = InputForm::floats;
  int bits = 0;
  int64_t run_size = 0;
  int64_t runs = 0;
  bool grouped = false;          // each run is a group; otherwise there is one
  const void* scales = nullptr;  // [groups, kPanel]
  DType scale_type = DType::f32;
  const int8_t* zeros = nullptr;         // [groups, kPanel], or null
  const InputRun* input_runs = nullptr;  // [rows, runs]
};

// The lowest bit of a word's code for `input`. Even inputs fill the low half, so that one shift brings a pair in place.
[[gnu::always_inline]] constexpr int code_place(int bits, int input) { return input % 2 * 16 + input / 2 * bits; }

// The same for codes that meet digits: the first four inputs are in the low halves of the word's bytes.
constexpr int code_place_for_digits(int input) { return input % 4 * 8 + input / 4 * 4; }

// A row of input, as a panel of integers takes it.
struct IntegerRow {
  Tensor in;
  const int32_t* order = nullptr;  // or null
  Int8Input rounding;
  int64_t run_size = 0;
  InputForm form = InputForm::floats;
  void* out = nullptr;
  InputRun* runs = nullptr;
};

// out = (in * row_scales) (panel * scales) + bias, for up to kBlockRows rows.
struct PanelProduct {
  Tensor in;             // float32, or bfloat16 for a paired layout if the kernels have `bf16_dot`
  RowScales row_scales;  // used only with `scales`
  const std::byte* panel = nullptr;
  DType weight_type = DType::f32;
  const float* scales = nullptr;  // the panel's: [kPanel], or [groups, kPanel], or null
  bool block_scales = false;      // the second of those
  const float* bias = nullptr;    // the panel's: [kPanel], or null
  bool gated = false;             // `out` gets silu(gate) * up
  int64_t first_output = 0;
  Tensor out;  // whole rows
  // In place of `weight_type` and all scales. `in` is then 32-bit words, as IntegerRow leaves them.
  IntegerPanel integers;
};

// A sequence's queries for one KV head are numbered token * (heads / kv_heads) + head in the group.
struct AttentionTask {
  int32_t seq;
  int32_t first_query;
};

// One worker's memory.
union alignas(64) Scratch {
  struct {
    float weights[kBlockInputs * kPanel];
    float sums[kBlockRows * kPanel];
    float group_sums[kBlockRows * kPanel];
  } product;
  struct {
    float queries[kQueryTile * kMaxHeadSize];
    float keys[kMaxHeadSize * kKeyTile];
    std::byte gathered_keys[sizeof keys];
    float values[kKeyTile * kMaxHeadSize];
    float scores[kQueryTile * kKeyTile];
    struct {
      float outputs[kQueryTile * kMaxHeadSize];
      float totals[kQueryTile * kMaxLanes];
      float peaks[kQueryTile];
    } run, settled;  // of the current kKeyRun positions, and of all before them
  } attention;
};

struct Kernels {
  bool bf16_dot;  // where both sides are bfloat16 or E4M3, they are multiplied as pairs of bfloat16

  void (*convert)(const void* from, DType from_type, void* to, DType to_type, int64_t count);
  // Writes E4M3 with one scale, and returns that.
  float (*quantize)(const void* from, DType from_type, ActFormat format, void* to, int64_t count);

  // These write the model's type to `out`, whatever format `args` asks for.
  void (*add_norm)(const AddNormArgs& args, int64_t token, const Tensor& out);
  void (*silu_mul)(const SiluMulArgs& args, int64_t token, const Tensor& out);
  void (*activate)(const ActivateArgs& args, int64_t token, const Tensor& out);
  void (*attend)(const AttendArgs& args, AttentionTask task, int kv_head, const Tensor& out, Scratch& scratch);

  void (*cap_logits)(const CapLogitsArgs& args, int64_t row);
  void (*rope_store)(const RopeStoreArgs& args, int64_t token);
  void (*multiply_panel)(const PanelProduct& product, Scratch& scratch);
  void (*multiply_integers)(const PanelProduct& product, Scratch& scratch);
  void (*prepare_row)(const IntegerRow& row);

  float (*largest)(const float* values, int64_t count);  // NaN if any is
  // The sum of exp((value - peak) / temperature), where no value is above `peak`.
  double (*sum_exp)(const float* values, int64_t count, float peak, float temperature);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_vnni {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}

}  // namespace quire::cpu
