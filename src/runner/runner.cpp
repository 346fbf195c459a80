#include "runner/runner.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace quire {
namespace {

constexpr int64_t kStagingBytes = 4 << 20;
constexpr int kMinLogitRows = 128;  // so that scoring a prompt takes few slices
constexpr int kMaxGraphRows = 1024;
constexpr int64_t kGraphBytesPerLayer = 128 << 10;

// The batch size of the graph after that for `rows`. Padding is nearly free on a GPU, where capturing is not; on the
// CPU it is the other way round.
int next_graph_size(int rows, bool gpu) {
  if (!gpu) return rows == 1 ? 2 : rows + 2;
  return rows + (rows < 8 ? rows : rows < 128 ? 8 : rows < 256 ? 16 : rows < 512 ? 32 : 64);
}

Capacity capacity_of(const Model& model, const RunnerConfig& config) {
  const int vocab_size = static_cast<int>(model.head().outputs());
  return {.rows = config.rows,
          .step_tokens = config.step_tokens,
          .model_len = config.model_len,
          .depth = config.depth,
          .vocab_size = vocab_size,
          .max_logprobs = std::min(config.max_logprobs, vocab_size),
          .groups = model.cache_specs()};
}

Buffer zeroed(Backend& backend, int64_t bytes) {
  Buffer buffer = backend.allocate(bytes);
  backend.fill(buffer.data(), 0, bytes);
  return buffer;
}

Logprobs read_logprobs(const Sampled& sampled, std::span<const TopLogprob> top) {
  Logprobs logprobs{.logprob = sampled.logprob, .rank = sampled.rank};
  for (const TopLogprob& entry : top) logprobs.top.push_back({entry.token, entry.logprob});
  std::ranges::sort(logprobs.top, {}, [](const TokenLogprob& entry) { return std::pair(-entry.logprob, entry.token); });
  return logprobs;
}

}  // namespace

Runner::Runner(std::unique_ptr<Backend> backend, std::unique_ptr<Model> model, const RunnerConfig& config)
    : backend_(std::move(backend)),
      model_(std::move(model)),
      capacity_(capacity_of(*model_, config)),
      state_(*backend_, capacity_),
      scratch_(*backend_, model_->attention().layer.dtype, config.step_tokens, model_->widths()),
      attention_workspace_(
          zeroed(*backend_, backend_->attention_workspace(model_->attention().layer, config.rows, config.step_tokens))),
      sample_workspace_(zeroed(*backend_, backend_->sample_workspace(config.rows))),
      picked_(backend_->allocate(config.rows * model_->head().inputs() * size_of(scratch_.dtype))),
      pages_(capacity_.groups.front().layers),
      sampling_(config.rows),
      flights_(config.depth) {
  QUIRE_CHECK(capacity_.groups.size() == 1 && config.rows <= config.step_tokens);
  logits_ = {nullptr, DType::f32, std::max(config.rows, kMinLogitRows), capacity_.vocab_size};
  logits_memory_ = backend_->allocate(logits_.bytes());
  logits_.data = logits_memory_.data();

  for (Flight& flight : flights_) {
    flight.staging = backend_->allocate_host(kStagingBytes);
    flight.sampled = backend_->allocate_host(config.rows * int64_t{sizeof(Sampled)});
    flight.top = backend_->allocate_host(config.rows * int64_t{sizeof(TopLogprob)} * capacity_.max_logprobs);
    flight.done = backend_->make_fence();
  }
  if (config.graphs) {
    const int most = std::min(config.rows, kMaxGraphRows);
    for (int rows = 1; rows < most; rows = next_graph_size(rows, backend_->info().gpu)) graphs_[rows] = {};
    graphs_[most] = {};
  }
  if (backend_->info().gpu) warm_up();
}

Runner::~Runner() {
  try {
    for (; ended_ < begun_; ++ended_) flight(ended_).done->wait();
    log::info("Ran {} steps: {} as graphs, {} decode steps without one", begun_, replays_, eager_decodes_);
  } catch (const Error& error) {
    log::debug("The last step did not end: {}", error.what());
  }
}

// A GPU library loads a kernel when it first needs it, which takes memory and time. So run passes of many sizes now,
// and any shape that it cannot do ends the start. They are all padding, and need no cache.
void Runner::warm_up() {
  Flight& first = flights_.front();
  state_.apply({}, capacity_.rows, first.staging);
  for (const auto& [rows, graph] : graphs_) run_pass(state_.batch(rows, rows, 1), rows);
  for (int tokens = capacity_.step_tokens; tokens > 1; tokens /= 2) run_pass(state_.batch(1, tokens, tokens), 1);
  first.done->record();
  first.done->wait();
}

int64_t Runner::block_bytes() const { return std::ssize(pages_) * model_->attention().page_bytes; }

int64_t Runner::graph_bytes() const {
  return backend_->info().gpu ? std::ssize(graphs_) * std::ssize(pages_) * kGraphBytesPerLayer : 0;
}

void Runner::start(int blocks, int model_len) {
  QUIRE_CHECK(model_len <= capacity_.model_len);
  capacity_.blocks = blocks;
  capacity_.model_len = model_len;
  cache_ = backend_->allocate(blocks * block_bytes());
  for (int64_t layer = 0; layer < std::ssize(pages_); ++layer) {
    pages_[layer] = cache_.as<std::byte>() + layer * blocks * model_->attention().page_bytes;
  }
  for (auto& [rows, graph] : graphs_) {
    graph = backend_->capture([this, size = rows] { run_pass(state_.batch(size, size, 1), size); });
  }
}

// From the tables to the logits of the first `picks` picked tokens.
void Runner::run_pass(const Batch& batch, int picks) {
  Pass pass{.backend = *backend_,
            .scratch = scratch_,
            .batch = batch,
            .tables = state_.tables(),
            .pages = pages_,
            .attention_workspace = attention_workspace_.data()};
  backend_->gather_inputs({.tables = pass.tables, .batch = batch});
  final_ = model_->finish(pass, model_->forward(pass, model_->embed(pass)));
  if (picks == 0) return;
  const Tensor picked = picked_.view(final_.dtype, picks, final_.cols);
  backend_->take_rows({.table = final_, .indices = state_.picks(), .out = picked});
  apply_head(picked);
}

void Runner::apply_head(const Tensor& in) {
  backend_->linear({.in = {.values = in}, .weight = &model_->head().weight(), .out = logits_.slice(0, in.rows)});
}

void Runner::forward(const StepPlan& plan) {
  QUIRE_CHECK(begun_ - ended_ < capacity_.depth && !plan.work.empty());
  Flight& next = flight(begun_);
  for (const RowInit& init : plan.admitted) sampling_.at(init.row) = init.sampling;
  next.work = plan.work;
  next.logprobs.clear();
  next.result.rows.assign(plan.work.size(), {});

  int tokens = 0;
  int max_query = 0;
  for (const Work& work : plan.work) {
    tokens += work.tokens;
    max_query = std::max(max_query, work.tokens);
    if (work.sample) next.logprobs.push_back(sampling_.at(work.row).logprobs);
  }

  const int seqs = static_cast<int>(plan.work.size());
  const auto graph = max_query == 1 ? graphs_.lower_bound(seqs) : graphs_.end();
  if (graph != graphs_.end()) {
    state_.apply(plan, graph->first, next.staging);
    graph->second();
    ++replays_;
  } else {
    state_.apply(plan, seqs, next.staging);
    run_pass(state_.batch(seqs, tokens, max_query), static_cast<int>(next.logprobs.size()));
    eager_decodes_ += max_query == 1;
  }
}

void Runner::sample(const TokenMasks& masks) {
  QUIRE_CHECK(masks.rows.empty());
  Flight& next = flight(begun_);
  SampleArgs args{.logits = logits_.slice(0, std::ssize(next.logprobs)),
                  .rows = state_.sampled_rows(),
                  .tables = state_.tables(),
                  .any_filter = false,
                  .any_logprobs = false,
                  .workspace = sample_workspace_.data(),
                  .out = next.sampled.as<Sampled>(),
                  .top = next.top.as<TopLogprob>(),
                  .max_top = capacity_.max_logprobs};
  bool any_logits = false;
  for (const Work& work : next.work) {
    const SamplingParams& sampling = sampling_[work.row];
    args.any_filter |= sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0;
    args.any_logprobs |= sampling.logprobs >= 0;
    any_logits |= work.logits > 0;
  }
  if (args.logits.rows > 0) backend_->sample(args);
  if (any_logits) download_logits(next);
  next.done->record();
  ++begun_;
}

// For scoring, and unlike the rest of a step it waits for the device. The rows that were sampled from are taken as they
// are; the others are then made in slices, in the same memory.
void Runner::download_logits(Flight& flight) {
  const int64_t vocab = logits_.cols;
  int sampled = 0;
  for (size_t i = 0; i < flight.work.size(); ++i) {
    const Work& work = flight.work[i];
    std::vector<float>& out = flight.result.rows[i].logits;
    out.resize(work.logits * vocab);
    if (work.sample && work.logits > 0) {
      backend_->download(&out[(work.logits - 1) * vocab], logits_.slice(sampled, 1).data, logits_.row_bytes());
    }
    sampled += work.sample;
  }

  int end = 0;
  for (size_t i = 0; i < flight.work.size(); ++i) {
    const Work& work = flight.work[i];
    end += work.tokens;
    const int64_t missing = work.logits - work.sample;
    for (int64_t done = 0; done < missing; done += logits_.rows) {
      const int64_t count = std::min(logits_.rows, missing - done);
      apply_head(final_.slice(end - work.logits + done, count));
      backend_->download(&flight.result.rows[i].logits[done * vocab], logits_.data, count * logits_.row_bytes());
    }
  }
}

StepResult Runner::wait() {
  QUIRE_CHECK(ended_ < begun_);
  Flight& oldest = flight(ended_++);
  oldest.done->wait();
  int64_t index = 0;  // among the sampled rows
  for (size_t i = 0; i < oldest.work.size(); ++i) {
    RowResult& row = oldest.result.rows[i];
    row.row = oldest.work[i].row;
    if (!oldest.work[i].sample) continue;
    const Sampled& sampled = oldest.sampled.as<Sampled>()[index];
    const int wanted = std::min(oldest.logprobs[index], capacity_.max_logprobs);
    const TopLogprob* top = oldest.top.as<TopLogprob>() + index * capacity_.max_logprobs;
    ++index;
    row.failed = sampled.token < 0;
    if (row.failed) continue;
    row.tokens.push_back(sampled.token);
    if (wanted >= 0) row.logprobs.push_back(read_logprobs(sampled, {top, top + wanted}));
  }
  return std::move(oldest.result);
}

}  // namespace quire
