// The pre-norm decoder with RoPE and a gated MLP: Llama, Mistral, Qwen2 and Qwen3.
#include "models/llama.h"

#include <algorithm>

#include "base/error.h"
#include "layers/attention.h"
#include "layers/embedding.h"
#include "layers/mlp.h"
#include "layers/norm.h"

namespace quire {
namespace {

constexpr const char* kEmbedding = "model.embed_tokens";

struct Block {
  Block(Loader& loader, const std::string& name, AttentionGroup& group, const LlamaTraits& traits)
      : attention_norm(loader, name + ".input_layernorm"),
        attention(loader, name + ".self_attn", group, traits.qk_norm),
        mlp_norm(loader, name + ".post_attention_layernorm"),
        mlp(loader, name + ".mlp") {}

  Hidden forward(Pass& pass, Hidden hidden, bool last) const {
    Activation attended = attention(pass, attention_norm(pass, hidden, attention.first()));
    if (last) pass.narrow(attended, hidden.residual);
    hidden.delta = attention.last()(pass, attended, pass.scratch.delta);
    hidden.delta = mlp(pass, mlp_norm(pass, hidden, mlp.first()));
    return hidden;
  }

  AddNorm attention_norm;
  Attention attention;
  AddNorm mlp_norm;
  GatedMlp mlp;
};

class Llama final : public Model {
 public:
  Llama(Loader& loader, const LlamaTraits& traits)
      : config_(loader.checkpoint().config()),
        group_(loader),
        embedding_(loader, kEmbedding, config_.vocab_size, config_.hidden_size),
        norm_(loader, "model.norm"),
        head_(Linear::head(loader, "lm_head", kEmbedding)) {
    for (int layer = 0; layer < config_.layers; ++layer) {
      blocks_.emplace_back(loader, fmt::format("model.layers.{}", layer), group_, traits);
    }
  }

  // Layers with a window keep the blocks behind it, so all share one table.
  std::vector<CacheSpec> cache_specs() const override {
    return {{.layers = config_.layers, .block_tokens = group_.shape().block_tokens}};
  }

  const AttentionGroup& attention() const override { return group_; }

  Widths widths() const override {
    const Block& block = blocks_.front();
    return {.hidden = config_.hidden_size,
            .queries = int64_t{config_.heads} * config_.head_dim,
            .projected = std::max(block.attention.first().outputs(), block.mlp.first().outputs()),
            .gated = config_.intermediate_size};
  }

  Hidden embed(Pass& pass) const override { return embedding_(pass); }

  Hidden forward(Pass& pass, Hidden hidden) const override {
    pass.plan_attention();
    for (const Block& block : blocks_) hidden = block.forward(pass, hidden, &block == &blocks_.back());
    return hidden;
  }

  Tensor finish(Pass& pass, Hidden hidden) const override { return norm_(pass, hidden, head_).values; }

  const Linear& head() const override { return head_; }

 private:
  ModelConfig config_;
  AttentionGroup group_;
  Embedding embedding_;
  AddNorm norm_;
  Linear head_;
  std::vector<Block> blocks_;
};

}  // namespace

std::unique_ptr<Model> load_llama(Loader& loader, const LlamaTraits& traits) {
  return std::make_unique<Llama>(loader, traits);
}

}  // namespace quire
