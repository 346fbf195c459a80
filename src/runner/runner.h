#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "layers/model.h"
#include "runner/device_state.h"
#include "step/executor.h"

namespace quire {

struct RunnerConfig {
  int rows = 0;
  int step_tokens = 0;  // at least `rows`
  int model_len = 0;
  int depth = 1;
  int max_logprobs = 0;
  bool graphs = true;
};

// Runs plans on one device.
//
// It starts in two stages, so that the cache can have exactly the memory that is left: the constructor takes all the
// rest and warms up, and `start` adds the cache and captures the graphs.
class Runner final : public Executor {
 public:
  Runner(std::unique_ptr<Backend> backend, std::unique_ptr<Model> model, const RunnerConfig& config);
  ~Runner() override;

  int64_t block_bytes() const;  // in all layers together
  int64_t graph_bytes() const;  // an upper estimate of what `start` needs beside the cache

  // `model_len` may be less than the config's.
  void start(int blocks, int model_len);

  const Capacity& capacity() const override { return capacity_; }
  void forward(const StepPlan& plan) override;
  void sample(const TokenMasks& masks) override;
  StepResult wait() override;

 private:
  // What one step in flight owns.
  struct Flight {
    Buffer staging;
    Buffer sampled;  // Sampled [rows]
    Buffer top;      // TopLogprob [rows, max_logprobs]
    std::unique_ptr<Fence> done;
    std::vector<Work> work;
    std::vector<int> logprobs;  // of each Work that samples, as its row asked at the time
    StepResult result;
  };

  Flight& flight(int64_t step) { return flights_[step % std::ssize(flights_)]; }
  void run_pass(const Batch& batch, int picks);
  void apply_head(const Tensor& in);
  void download_logits(Flight& flight);
  void warm_up();

  std::unique_ptr<Backend> backend_;  // first, since all that follows holds its memory
  std::unique_ptr<Model> model_;
  Capacity capacity_;
  DeviceState state_;
  Scratch scratch_;
  Buffer attention_workspace_;
  Buffer sample_workspace_;
  Buffer picked_;  // the head's input
  Buffer logits_memory_;
  Tensor logits_;
  Tensor final_;  // what Model::finish gave: the same memory in every pass
  Buffer cache_;
  std::vector<void*> pages_;
  std::map<int, Graph> graphs_;  // decode passes, by their number of rows

  std::vector<SamplingParams> sampling_;  // by row
  std::vector<Flight> flights_;
  int64_t begun_ = 0;  // steps
  int64_t ended_ = 0;
  int64_t replays_ = 0;
  int64_t eager_decodes_ = 0;
};

}  // namespace quire
