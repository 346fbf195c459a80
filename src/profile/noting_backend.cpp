#include "profile/noting_backend.h"

#include <utility>

namespace quire::profile {
namespace {

class NotingBackend final : public Backend {
 public:
  NotingBackend(std::unique_ptr<Backend> real, Notes& notes) : real_(std::move(real)), notes_(notes) {}

  const DeviceInfo& info() const override { return real_->info(); }
  MemoryUse memory() const override { return real_->memory(); }
  Buffer allocate(int64_t bytes) override { return real_->allocate(bytes); }
  Buffer allocate_host(int64_t bytes) override { return real_->allocate_host(bytes); }
  void upload(void* device, const void* host, int64_t bytes) override { real_->upload(device, host, bytes); }
  void fill(void* device, uint8_t value, int64_t bytes) override { real_->fill(device, value, bytes); }
  void download(void* host, const void* device, int64_t bytes) override {
    note({.op = {.name = {"download"}}}, [&] { real_->download(host, device, bytes); });
  }

  std::unique_ptr<Fence> make_fence() override { return real_->make_fence(); }
  int count_launches(const std::function<void()>& enqueue) override { return real_->count_launches(enqueue); }

  // The CPU calls the ops again at each replay. A GPU does not, so a pass before the capture lists them, and how many
  // kernels each launches.
  Graph capture(std::function<void()> enqueue) override {
    if (!info().gpu) return real_->capture(std::move(enqueue));
    const auto ops = listed_ = std::make_shared<std::vector<Op>>();
    enqueue();
    listed_.reset();
    return [this, ops, graph = real_->capture(std::move(enqueue))] { note({.graph = ops}, graph); };
  }

  Choice select(const LayerDesc& layer) const override { return real_->select(layer); }
  AttentionChoice select(const AttentionDesc& layer) const override { return real_->select(layer); }
  PackedWeight pack(const Choice& choice, WeightShard shard) override { return real_->pack(choice, shard); }

  int64_t attention_workspace(const AttentionDesc& layer, int seqs, int tokens) const override {
    return real_->attention_workspace(layer, seqs, tokens);
  }
  int64_t sample_workspace(int rows) const override { return real_->sample_workspace(rows); }

  void scatter(const ScatterArgs& args) override { run(&Backend::scatter, args); }
  void gather_inputs(const GatherInputsArgs& args) override { run(&Backend::gather_inputs, args); }
  void take_rows(const TakeRowsArgs& args) override { run(&Backend::take_rows, args); }
  void quantize(const QuantizeArgs& args) override { run(&Backend::quantize, args); }
  void add_norm(const AddNormArgs& args) override { run(&Backend::add_norm, args); }
  void linear(const LinearArgs& args) override { run(&Backend::linear, args); }
  void silu_mul(const SiluMulArgs& args) override { run(&Backend::silu_mul, args); }
  void gated_linear(const GatedLinearArgs& args) override { run(&Backend::gated_linear, args); }
  void activate(const ActivateArgs& args) override { run(&Backend::activate, args); }
  void cap_logits(const CapLogitsArgs& args) override { run(&Backend::cap_logits, args); }
  void experts(const ExpertsArgs& args) override { run(&Backend::experts, args); }
  void rope_store(const RopeStoreArgs& args) override { run(&Backend::rope_store, args); }
  void plan_attention(const PlanAttentionArgs& args) override { run(&Backend::plan_attention, args); }
  void attend(const AttendArgs& args) override { run(&Backend::attend, args); }
  void adjust_logits(const AdjustLogitsArgs& args) override { run(&Backend::adjust_logits, args); }
  void sample(const SampleArgs& args) override { run(&Backend::sample, args); }
  void score(const ScoreArgs& args) override { run(&Backend::score, args); }

 private:
  template <class Args>
  void run(void (Backend::*op)(const Args&), const Args& args) {
    const auto enqueue = [&] { (*real_.*op)(args); };
    if (!listed_) return note({.op = describe(args)}, enqueue);
    listed_->emplace_back(describe(args)).launches = real_->count_launches(enqueue);
  }

  void note(Call call, FunctionRef<void()> enqueue) {
    if (!notes_.calls) return enqueue();
    notes_.tracer->run(enqueue);
    call.last_id = notes_.tracer->last_id();
    notes_.calls->push_back(std::move(call));
  }

  std::unique_ptr<Backend> real_;
  Notes& notes_;
  std::shared_ptr<std::vector<Op>> listed_;  // while a graph's ops are being listed
};

}  // namespace

std::unique_ptr<Backend> make_noting_backend(std::unique_ptr<Backend> real, Notes& notes) {
  return std::make_unique<NotingBackend>(std::move(real), notes);
}

}  // namespace quire::profile
