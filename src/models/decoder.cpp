#include "models/decoder.h"

#include <algorithm>
#include <utility>

namespace quire {
namespace {

Hidden run(const Block& block, Pass& pass, Hidden hidden, bool last) {
  const Attention& attention = block.attention;
  Activation attended = attention(pass, block.attention_norm(pass, hidden, attention.first()));
  if (last) pass.narrow(attended, hidden.residual);
  hidden.delta = attention.last()(pass, attended, pass.scratch.delta);
  hidden.delta_weight = block.after_attention.as<float>();
  hidden.delta = (*block.mlp)(pass, block.mlp_norm(pass, hidden, block.mlp->first()));
  hidden.delta_weight = block.after_mlp.as<float>();
  return hidden;
}

class Decoder final : public Model {
 public:
  Decoder(Loader& loader, Ends ends, FunctionRef<Block(AttentionGroup&, int)> load_block)
      : group_(loader), ends_(std::move(ends)), logit_cap_(loader.checkpoint().config().logit_cap) {
    for (int layer = 0; layer < loader.checkpoint().config().layers; ++layer)
      blocks_.push_back(load_block(group_, layer));
    if (logit_cap_ != 0) loader.backend().require(Feature::cap_logits);
  }

  const AttentionGroup& attention() const override { return group_; }

  Widths widths() const override {
    Widths widths{.hidden = ends_.head.inputs()};
    for (const Block& block : blocks_) {
      const Widths mlp = block.mlp->widths();
      widths.queries = std::max(widths.queries, block.attention.last().inputs());
      widths.projected = std::max({widths.projected, block.attention.first().outputs(), mlp.projected});
      widths.gated = std::max(widths.gated, mlp.gated);
    }
    return widths;
  }

  Hidden embed(Pass& pass) const override { return ends_.embedding(pass); }

  Hidden forward(Pass& pass, Hidden hidden) const override {
    pass.plan_attention();
    for (const Block& block : blocks_) hidden = run(block, pass, hidden, &block == &blocks_.back());
    return hidden;
  }

  Tensor finish(Pass& pass, Hidden hidden) const override { return ends_.norm(pass, hidden, ends_.head).values; }

  const Linear& head() const override { return ends_.head; }
  float logit_cap() const override { return logit_cap_; }

 private:
  AttentionGroup group_;
  Ends ends_;
  float logit_cap_;
  std::vector<Block> blocks_;
};

}  // namespace

std::unique_ptr<Model> make_decoder(Loader& loader, Ends ends, FunctionRef<Block(AttentionGroup&, int)> load_block) {
  return std::make_unique<Decoder>(loader, std::move(ends), load_block);
}

}  // namespace quire
