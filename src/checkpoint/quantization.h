#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quire {

class Checkpoint;

// How one linear module is stored. `weights` is `none` exactly when `input` is.
struct QuantScheme {
  enum class Weights : uint8_t { none, fp8_tensor, fp8_channel };     // MODULE.weight_scale: one value, or one a row
  enum class Input : uint8_t { none, static_tensor, dynamic_token };  // static has MODULE.input_scale
  Weights weights = Weights::none;
  Input input = Input::none;

  bool quantized() const { return weights != Weights::none; }
  bool operator==(const QuantScheme&) const = default;
};

// What a checkpoint declares about its quantization. Cheap to copy.
class Quantization {
 public:
  Quantization() = default;  // not quantized

  // Refuses by name every method, scheme, sparsity and transform that Quire cannot run.
  static Quantization read(const std::filesystem::path& folder, std::string_view hf_overrides = {});

  // "compressed-tensors", or empty.
  std::string_view method() const;

  // `module` is a linear layer's unfused name: "model.layers.0.self_attn.q_proj", "lm_head".
  QuantScheme scheme(std::string_view module) const;

  // Whether there is a `kv_cache_scheme`, which is then FP8 with one static scale a tensor.
  bool declares_fp8_kv_cache() const;

 private:
  struct Rules;
  std::shared_ptr<const Rules> rules_;
};

// The tensor `name` as `count` floats, each finite and above zero. Its shape may be [count] or [count, 1], or [] for
// one.
std::vector<float> read_scales(const Checkpoint& checkpoint, std::string_view name, int64_t count = 1);

// The cache holds fp8(k / KvScales::k), and likewise for v.
struct KvScales {
  float k = 1;
  float v = 1;
  std::optional<float> q;  // for FP8 queries
  std::string source;  // for the log, alike for all layers: "k_scale and v_scale", "kv_scale"; empty if none is stored
  std::vector<std::string> tensors;  // the full names that were read
};

// `attention` is the module's name: "model.layers.0.self_attn". A lone scale serves for both.
KvScales read_kv_scales(const Checkpoint& checkpoint, std::string_view attention);

}  // namespace quire
