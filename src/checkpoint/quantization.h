#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

namespace quire {

namespace checkpoint {
struct Declaration;
}

// How one linear module is stored. Without quantized weights, `input` is `none` too.
struct QuantScheme {
  // One scale, one a row, or one for each square of kBlock; or as `integers` says.
  enum class Weights : uint8_t { none, fp8_tensor, fp8_channel, fp8_block, integer };
  // From the coarsest to the most exact. A static scale is stored; a group is kBlock channels of a token.
  enum class Input : uint8_t { static_tensor, dynamic_token, dynamic_group, none };
  static constexpr int kBlock = 128;

  struct Integers {
    // The last two are compressed-tensors' pack-quantized and int-quantized.
    enum class Layout : uint8_t { gptq, gptq_v1, awq, rows, bytes };
    Layout layout = Layout::rows;
    int bits = 0;
    int group = 0;  // 0: a whole channel
    bool symmetric = true;
    bool reordered = false;  // a tensor gives each input's group
    bool symmetric_input = true;

    bool operator==(const Integers&) const = default;
  };

  Weights weights = Weights::none;
  Input input = Input::none;  // INT8 for integer weights, and else FP8
  Integers integers;

  bool quantized() const { return weights != Weights::none; }
  bool operator==(const QuantScheme&) const = default;
};

// What a checkpoint declares about its quantization. Cheap to copy.
class Quantization {
 public:
  Quantization() = default;  // not quantized

  // Refuses by name every method, scheme, sparsity and transform that Quire cannot run.
  static Quantization read(const std::filesystem::path& folder, std::string_view hf_overrides = {});

  // "fp8", "compressed-tensors", "modelopt", "quark", "gptq", "awq", or empty.
  std::string_view method() const;

  // Whether `--quantization flag` suits the checkpoint: the flag is empty, names its method, or is "fp8" for one that
  // is not quantized.
  bool agrees_with(std::string_view flag) const;

  // `module` is a linear layer's name as stored: "model.layers.0.self_attn.q_proj", "lm_head".
  QuantScheme scheme(std::string_view module) const;

  // Whether the cache is FP8 unless a flag says otherwise. As in vLLM, only compressed-tensors and ModelOpt ask that.
  bool declares_fp8_kv_cache() const;

 private:
  std::shared_ptr<const checkpoint::Declaration> declaration_;
};

}  // namespace quire
