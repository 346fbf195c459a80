#include "app/scoring.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <iterator>
#include <mutex>
#include <utility>

#include "app/logits_file.h"
#include "base/error.h"
#include "base/log.h"
#include "base/thread_pool.h"
#include "engine/engine.h"

namespace quire {
namespace {

// Carries events from the engine's thread to the caller's. A GPU makes logits faster than a disk takes them, so the
// engine is held up while too many wait here.
class Mailbox {
 public:
  void put(std::vector<TokenEvent> events) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return logits_ < kMostLogits || closed_; });
    for (TokenEvent& event : events) {
      logits_ += event.logits.size();
      events_.push_back(std::move(event));
    }
    changed_.notify_all();
  }

  std::vector<TokenEvent> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !events_.empty(); });
    logits_ = 0;
    changed_.notify_all();
    return std::exchange(events_, {});
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  static constexpr size_t kMostLogits = size_t{32} << 20;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<TokenEvent> events_;
  size_t logits_ = 0;
  bool closed_ = false;
};

// A window's request has the window's number as its id; fillers have higher ones.
std::vector<Request> make_batch(std::span<const Window> windows, size_t first, const ScoringOptions& options) {
  const size_t size = options.batch_size;
  const size_t count = std::min(size, windows.size() - first);
  std::vector<Request> batch;
  if (options.mode == ScoringMode::prefill) {
    for (size_t index = first; index < first + count; ++index) {
      const auto tokens = windows[index].tokens;
      batch.push_back({.id = index,
                       .prompt = {tokens.begin(), tokens.end() - 1},
                       .sampling = {.temperature = 0},
                       .forced = {tokens.back()},
                       .logits = Logits::all});
    }
    return batch;
  }

  // Fillers repeat the windows, and a short window is padded, so that the batch keeps its size to the last step.
  const int steps = windows[first].positions();
  const auto decode = [&](RequestId id, std::span<const Token> tokens, Logits logits) {
    std::vector<Token> forced(tokens.begin() + 1, tokens.end());
    forced.resize(steps, tokens.back());
    return Request{.id = id,
                   .prompt = {tokens.front()},
                   .sampling = {.temperature = 0},
                   .max_tokens = steps,
                   .forced = std::move(forced),
                   .logits = logits};
  };
  for (size_t row = 0; row < size; ++row) {
    batch.push_back(decode(windows.size() + row, windows[first + row % count].tokens, Logits::none));
  }
  // The scored rows are spread up to the last one, where a kernel's partial tile is.
  for (size_t index = 0; index < count; ++index) {
    batch[(index + 1) * size / count - 1] = decode(first + index, windows[first + index].tokens, Logits::outputs);
  }
  return batch;
}

struct Softmax {
  int64_t top = 0;        // the first of the highest logits
  double log_total = 0;   // a token's log-probability is its logit less this
  double difference = 0;  // the expected value of `logits - other`
};

Softmax softmax(std::span<const float> logits, std::span<const float> other = {}) {
  const auto top = std::ranges::max_element(logits);
  const float highest = *top;
  double total = 0;
  double difference = 0;
  for (size_t token = 0; token < logits.size(); ++token) {
    const double weight = std::exp(logits[token] - highest);
    total += weight;
    if (!other.empty()) difference += weight * (double{logits[token]} - other[token]);
  }
  return {.top = top - logits.begin(), .log_total = highest + std::log(total), .difference = difference / total};
}

// Turns rows of logits into figures, on a pool. Each position has its own, so the means do not depend on timing.
class Tally {
 public:
  Tally(std::span<const Window> windows, const ScoringOptions& options, int vocab_size)
      : windows_(windows),
        options_(options),
        vocab_size_(vocab_size),
        received_(windows.size()),
        figures_(windows.back().end_position()),
        pool_(available_cores()),
        references_(pool_.size(), std::vector<float>(vocab_size)) {}

  void add(const std::vector<TokenEvent>& events) {
    std::vector<Position> positions;
    for (const TokenEvent& event : events) {
      if (event.request >= windows_.size()) continue;
      const Window& window = windows_[event.request];
      int& received = received_[event.request];
      for (size_t at = 0; at < event.logits.size() && received < window.positions(); at += vocab_size_, ++received) {
        positions.push_back({.index = window.first_position + received,
                             .next = window.tokens[received + 1],
                             .logits = std::span(event.logits).subspan(at, vocab_size_)});
      }
    }
    pool_.for_each(std::ssize(positions), [&](int64_t index, int worker) { measure(positions[index], worker); });
    done_ += positions.size();
  }

  double share_done() const { return static_cast<double>(done_) / static_cast<double>(figures_.size()); }

  Score means() const {
    QUIRE_CHECK(done_ == figures_.size());
    Score score;
    for (const Figures& figures : figures_) {
      score.loss += figures.loss;
      score.kl_divergence += figures.kl_divergence;
      score.top_token_agreement += figures.same_top;
    }
    for (double* sum : {&score.loss, &score.kl_divergence, &score.top_token_agreement}) *sum /= done_;
    return score;
  }

 private:
  struct Position {
    int64_t index = 0;
    Token next = 0;
    std::span<const float> logits;
  };

  struct Figures {
    double loss = 0;
    double kl_divergence = 0;
    bool same_top = false;
  };

  void measure(const Position& position, int worker) {
    Figures& figures = figures_[position.index];
    const Softmax ours = softmax(position.logits);
    figures.loss = ours.log_total - position.logits[position.next];
    if (!std::isfinite(figures.loss)) fail("the logits at position {} hold a NaN or an infinity", position.index);
    if (options_.save) options_.save->write(position.index, position.logits);
    if (!options_.reference) return;
    options_.reference->read(position.index, references_[worker]);
    const Softmax theirs = softmax(references_[worker], position.logits);
    figures.kl_divergence = theirs.difference - theirs.log_total + ours.log_total;
    figures.same_top = theirs.top == ours.top;
  }

  std::span<const Window> windows_;
  ScoringOptions options_;
  size_t vocab_size_;
  std::vector<int> received_;     // rows so far, for each window
  std::vector<Figures> figures_;  // for each position
  size_t done_ = 0;
  ThreadPool pool_;
  std::vector<std::vector<float>> references_;  // one row for each worker
};

void check_room(const Capacity& capacity, int tokens, const ScoringOptions& options) {
  if (tokens > capacity.model_len) {
    fail("a window of {} tokens exceeds the model length of {}: lower --window", tokens, capacity.model_len);
  }
  if (const int64_t slots = context_tokens(capacity.groups, capacity.blocks, capacity.step_tokens); tokens > slots) {
    fail("a window of {} tokens exceeds the KV cache, which holds {}: lower --window", tokens, slots);
  }
  const int rows = std::min(capacity.rows, capacity.step_tokens);
  if (options.mode == ScoringMode::decode && options.batch_size > rows) {
    fail("--batch-size is {}, but --max-num-seqs and --max-num-batched-tokens allow {} rows a step", options.batch_size,
         rows);
  }
}

void run_batches(Engine& engine, Mailbox& mailbox, Tally& tally, std::span<const Window> windows,
                 const ScoringOptions& options) {
  constexpr std::chrono::seconds kReportEvery{10};
  auto reported = std::chrono::steady_clock::now();
  size_t next = 0;
  size_t open = 0;
  const auto keep_busy = [&] {
    if (open > 0 || next >= windows.size()) return;
    std::vector<Request> batch = make_batch(windows, next, options);
    open = batch.size();
    next += options.batch_size;
    engine.submit(std::move(batch));
  };
  for (keep_busy(); open > 0;) {
    const std::vector<TokenEvent> events = mailbox.take();
    for (const TokenEvent& event : events) {
      if (event.finish == FinishReason::error) fail("scoring failed: {}", event.error);
      if (event.finish != FinishReason::none) --open;
    }
    keep_busy();
    tally.add(events);
    if (const auto now = std::chrono::steady_clock::now(); now - reported > kReportEvery) {
      log::info("Scored {:.0f}%", 100 * tally.share_done());
      reported = now;
    }
  }
}

}  // namespace

std::vector<Window> cut_windows(std::span<const Token> tokens, int size) {
  std::vector<Window> windows;
  while (tokens.size() >= 2) {
    const size_t count = std::min<size_t>(size, tokens.size());
    windows.push_back({tokens.first(count), windows.empty() ? 0 : windows.back().end_position()});
    tokens = tokens.subspan(count);
  }
  return windows;
}

Score score(Executor& executor, std::span<const Window> windows, const ScoringOptions& options) {
  check_room(executor.capacity(), windows.front().positions() + 1, options);
  Tally tally(windows, options, executor.capacity().vocab_size);
  Mailbox mailbox;
  // Without the prefix cache, rows that repeat a window share no block.
  Engine engine(executor, {.prefix_caching = false, .chunked_prefill = options.chunked_prefill},
                {.events = [&](std::vector<TokenEvent> events) { mailbox.put(std::move(events)); },
                 .fault = [](const std::string&) { /* each request's error event has the reason */ }});

  const auto start = std::chrono::steady_clock::now();
  try {
    run_batches(engine, mailbox, tally, windows, options);
  } catch (...) {
    mailbox.close();  // the engine cannot stop while it waits there
    throw;
  }
  Score result = tally.means();
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const EngineStats stats = engine.stats();
  result.steps = stats.steps;
  result.preemptions = stats.preemptions;
  if (stats.preemptions > 0) {
    log::warning("The cache is too small for the batch: {} preemptions sent tokens through prefill again",
                 stats.preemptions);
  }
  return result;
}

}  // namespace quire
