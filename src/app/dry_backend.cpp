#include "app/dry_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace quire {
namespace {

class PassedFence final : public Fence {
 public:
  void record() override {}
  void wait() override {}
};

// Addresses, with no memory behind them until they are written.
Buffer map(int64_t bytes, int protection) {
  const size_t length = std::max<int64_t>(bytes, 1);
  void* data = mmap(nullptr, length, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail("out of memory: the system refused addresses for {}", log::bytes(bytes));
  return {data, bytes, [length](void* mapping) { munmap(mapping, length); }};
}

class DryBackend final : public Backend {
 public:
  explicit DryBackend(std::shared_ptr<const Backend> real) : real_(std::move(real)) {}

  const DeviceInfo& info() const override { return real_->info(); }

  MemoryUse memory() const override {
    MemoryUse use = real_->memory();
    use.allocated += allocated_;
    use.free = std::max<int64_t>(use.free - allocated_, 0);
    return use;
  }

  Buffer allocate(int64_t bytes) override {
    auto owner = std::make_shared<Buffer>(map(bytes, PROT_NONE));
    allocated_ += bytes;
    return {owner->data(), bytes, [this, owner](void* /*data*/) {
              allocated_ -= owner->bytes();
              *owner = {};
            }};
  }

  Buffer allocate_host(int64_t bytes) override { return map(bytes, PROT_READ | PROT_WRITE); }
  void upload(void* /*device*/, const void* /*host*/, int64_t /*bytes*/) override {}
  void download(void* host, const void* /*device*/, int64_t bytes) override {
    std::fill_n(static_cast<std::byte*>(host), bytes, std::byte{});
  }
  void fill(void* /*device*/, uint8_t /*value*/, int64_t /*bytes*/) override {}

  std::unique_ptr<Fence> make_fence() override { return std::make_unique<PassedFence>(); }
  Graph capture(std::function<void()> /*enqueue*/) override {
    return [] {};
  }
  int count_launches(const std::function<void()>& /*enqueue*/) override { return 0; }

  Choice select(const LayerDesc& layer) const override { return real_->select(layer); }
  AttentionChoice select(const AttentionDesc& layer) const override { return real_->select(layer); }
  PackedWeight pack(const Choice& choice, WeightShard shard) override {
    // A choice may leave out the bias, which no back end keeps in more than float32.
    const bool biased = std::ranges::any_of(shard, [](const WeightPart& part) { return static_cast<bool>(part.bias); });
    return {.choice = choice,
            .values = allocate(choice.bytes),
            .bias = biased ? allocate(choice.layer.outputs * size_of(DType::f32)) : Buffer()};
  }

  int64_t attention_workspace(const AttentionDesc& layer, int seqs, int tokens) const override {
    return real_->attention_workspace(layer, seqs, tokens);
  }
  int64_t sample_workspace(int rows) const override { return real_->sample_workspace(rows); }

  void scatter(const ScatterArgs& /*args*/) override {}
  void gather_inputs(const GatherInputsArgs& /*args*/) override {}
  void take_rows(const TakeRowsArgs& /*args*/) override {}
  void quantize(const QuantizeArgs& /*args*/) override {}
  void add_norm(const AddNormArgs& /*args*/) override {}
  void linear(const LinearArgs& /*args*/) override {}
  void silu_mul(const SiluMulArgs& /*args*/) override {}
  void activate(const ActivateArgs& /*args*/) override {}
  void cap_logits(const CapLogitsArgs& /*args*/) override {}
  void experts(const ExpertsArgs& /*args*/) override {}
  void rope_store(const RopeStoreArgs& /*args*/) override {}
  void plan_attention(const PlanAttentionArgs& /*args*/) override {}
  void attend(const AttendArgs& /*args*/) override {}
  void adjust_logits(const AdjustLogitsArgs& /*args*/) override {}
  void sample(const SampleArgs& /*args*/) override {}
  void score(const ScoreArgs& /*args*/) override {}

 private:
  std::shared_ptr<const Backend> real_;
  int64_t allocated_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_dry_backend(std::shared_ptr<const Backend> real) {
  return std::make_unique<DryBackend>(std::move(real));
}

}  // namespace quire
