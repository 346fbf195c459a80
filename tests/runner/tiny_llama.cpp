#include "runner/tiny_llama.h"

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <random>
#include <string>

#include "base/dtype.h"
#include "base/error.h"

namespace quire {
namespace {

constexpr int kVocab = 512;
constexpr int kHidden = 128;
constexpr int kIntermediate = 256;
constexpr int kLayers = 2;
constexpr int kHeads = 4;
constexpr int kKvHeads = 2;
constexpr int kHeadSize = 64;

// Makes one safetensors file of bfloat16 tensors.
class Weights {
 public:
  // Inputs of unit size give outputs of size `gain`.
  void linear(const std::string& module, int rows, int cols, float gain = 1) {
    add(module + ".weight", fmt::format("{},{}", rows, cols), rows * cols, 0,
        gain / std::sqrt(static_cast<float>(cols)));
  }

  void norm(const std::string& module) { add(module + ".weight", std::to_string(kHidden), kHidden, 1, 0.1F); }
  void scale(const std::string& name, float value) { add(name, "1", 1, value, 0); }

  std::string file() const {
    std::string header = "{" + entries_ + R"("__metadata__":{"format":"pt"}})";
    header.append(8 - header.size() % 8, ' ');
    const uint64_t size = header.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data_;
  }

 private:
  void add(const std::string& name, const std::string& shape, int count, float mean, float deviation) {
    const size_t start = data_.size();
    for (int i = 0; i < count; ++i) {
      const uint16_t bits = float_to_bf16(mean + deviation * normal_(random_));
      data_.append(reinterpret_cast<const char*>(&bits), sizeof bits);
    }
    entries_ += fmt::format(R"("{}":{{"dtype":"BF16","shape":[{}],"data_offsets":[{},{}]}},)", name, shape, start,
                            data_.size());
  }

  std::mt19937 random_;
  std::normal_distribution<float> normal_;
  std::string entries_;
  std::string data_;
};

std::string weights_file() {
  Weights weights;
  weights.linear("model.embed_tokens", kVocab, kHidden, std::sqrt(static_cast<float>(kHidden)));
  for (int index = 0; index < kLayers; ++index) {
    const std::string layer = fmt::format("model.layers.{}.", index);
    weights.norm(layer + "input_layernorm");
    weights.linear(layer + "self_attn.q_proj", kHeads * kHeadSize, kHidden, 1.6F);
    weights.linear(layer + "self_attn.k_proj", kKvHeads * kHeadSize, kHidden, 1.6F);
    weights.linear(layer + "self_attn.v_proj", kKvHeads * kHeadSize, kHidden);
    weights.linear(layer + "self_attn.o_proj", kHidden, kHeads * kHeadSize, 2);
    weights.scale(layer + "self_attn.k_scale", 0.25F);
    weights.scale(layer + "self_attn.v_scale", 0.5F);
    weights.norm(layer + "post_attention_layernorm");
    weights.linear(layer + "mlp.gate_proj", kIntermediate, kHidden);
    weights.linear(layer + "mlp.up_proj", kIntermediate, kHidden);
    weights.linear(layer + "mlp.down_proj", kHidden, kIntermediate);
  }
  weights.norm("model.norm");
  weights.linear("lm_head", kVocab, kHidden, 1.5F);
  return weights.file();
}

std::string config_file() {
  return fmt::format(
      R"({{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
           "vocab_size": {}, "hidden_size": {}, "intermediate_size": {}, "num_hidden_layers": {},
           "num_attention_heads": {}, "num_key_value_heads": {}, "head_dim": {}, "hidden_act": "silu",
           "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "tie_word_embeddings": false}})",
      kVocab, kHidden, kIntermediate, kLayers, kHeads, kKvHeads, kHeadSize);
}

void write(const std::filesystem::path& path, const std::string& bytes) {
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush)) fail("cannot write {}", path.string());
}

}  // namespace

TinyLlama::TinyLlama() {
  std::string name = std::filesystem::temp_directory_path() / "quire-tiny-llama-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("cannot make the folder {}", name);
  folder_ = name;
  write(folder_ / "config.json", config_file());
  write(folder_ / "model.safetensors", weights_file());
}

TinyLlama::~TinyLlama() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

}  // namespace quire
