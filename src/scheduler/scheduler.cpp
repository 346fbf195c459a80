#include "scheduler/scheduler.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/math.h"
#include "scheduler/limits.h"

namespace quire {
namespace {

using Stage = Sequence::Stage;

int block_tokens_of(const Capacity& capacity) {
  QUIRE_CHECK(capacity.groups.size() == 1 && capacity.groups.front().block_tokens > 0);
  QUIRE_CHECK(capacity.rows > 0 && capacity.step_tokens > 0 && capacity.depth > 0);
  return capacity.groups.front().block_tokens;
}

// Whether it will need more room than `slots`. Its last token is never run.
bool outgrows(const Sequence& sequence, int slots) { return sequence.limit - 1 > slots; }

}  // namespace

// A plan in the making.
struct Scheduler::Draft {
  StepPlan plan;
  std::vector<Handle> sequences;  // of plan.work
  int budget = 0;                 // tokens left
  int growing = 0;                // running sequences that will need another block
  bool short_of_blocks = false;
  int due_back = 0;  // once short: blocks that leaving sequences will return, less those already waited for
};

Scheduler::Scheduler(Capacity capacity, SchedulerConfig config)
    : capacity_(std::move(capacity)),
      config_(config),
      block_tokens_(block_tokens_of(capacity_)),
      pool_(capacity_.blocks) {
  for (Row row = capacity_.rows - 1; row >= 0; --row) free_rows_.push_back(row);
}

void Scheduler::add(Request request) {
  Sequence sequence;
  sequence.id = request.id;
  sequence.arrival = arrivals_++;
  sequence.sampling = request.sampling;
  sequence.limit = length_limit(request, capacity_);
  sequence.length = sequence.promised = static_cast<int>(request.prompt.size());
  sequence.reads_cache = config_.prefix_caching && request.logits != Logits::all;
  switch (request.logits) {
    case Logits::none: sequence.next_logits = std::numeric_limits<int>::max(); break;
    case Logits::outputs: sequence.next_logits = sequence.length - 1; break;
    case Logits::all: sequence.next_logits = 0; break;
  }
  sequence.tokens = std::move(request.prompt);
  const int64_t forced = std::min<int64_t>(std::ssize(request.forced), sequence.limit - sequence.length);
  sequence.tokens.insert(sequence.tokens.end(), request.forced.begin(), request.forced.begin() + forced);
  sequence.stop_tokens = std::move(request.stop_tokens);
  std::sort(sequence.stop_tokens.begin(), sequence.stop_tokens.end());
  open_.emplace(request.id, waiting_.insert(waiting_.end(), std::move(sequence)));
}

void Scheduler::cancel(RequestId id) {
  const auto found = open_.find(id);
  if (found == open_.end()) return;
  const Handle sequence = found->second;
  if (sequence->stage == Stage::waiting) {
    open_.erase(found);
    waiting_.erase(sequence);
    return;
  }
  close(sequence);
  if (sequence->steps == 0) settle(sequence);
}

std::vector<RequestId> Scheduler::open_requests() const {
  std::vector<RequestId> ids;
  ids.reserve(open_.size());
  for (const auto& entry : open_) ids.push_back(entry.first);
  return ids;
}

std::optional<StepPlan> Scheduler::plan() {
  Draft draft{.budget = capacity_.step_tokens};
  draft.plan.work.reserve(running_.size());
  draft.sequences.reserve(running_.size());
  plan_running(draft);
  // A newcomer must not take the blocks that others wait for, nor pass a preempted sequence.
  bool admitting = !draft.short_of_blocks && preempted_ == 0;
  while (admitting && !waiting_.empty()) admitting = admit(waiting_.begin(), draft);
  if (draft.sequences.empty()) return std::nullopt;
  steps_.push_back(std::move(draft.sequences));
  return std::move(draft.plan);
}

void Scheduler::plan_running(Draft& draft) {
  auto sequence = running_.begin();
  while (sequence != running_.end() && draft.budget > 0) {
    if (sequence->promised <= sequence->slots || grow(sequence, draft)) {
      add_work(sequence++, draft);
    } else if (sequence->stage == Stage::running) {
      ++sequence;
    } else {
      return;  // victims go from the back, so it was the last
    }
  }
}

// Finds a decoding sequence its next block, preempting for it if need be. False if it must sit this step out, because
// a step in flight still names that block, or because it was preempted itself.
bool Scheduler::grow(Handle sequence, Draft& draft) {
  while (pool_.available() == 0) {
    if (!std::exchange(draft.short_of_blocks, true)) {
      for (const Sequence& other : leaving_) draft.due_back += blocks_due_back(other);
    }
    if (draft.due_back > 0) {
      --draft.due_back;
      return false;
    }
    const auto victim = std::prev(running_.end());
    ++counts_.preemptions;
    withdraw(victim, Stage::preempted);
    if (victim->steps == 0) {
      settle(victim);
    } else {
      draft.due_back += blocks_due_back(*victim);
    }
    if (sequence->stage != Stage::running) return false;
  }
  grant(*sequence, pool_.allocate(), draft);
  return true;
}

int Scheduler::blocks_due_back(const Sequence& sequence) const {
  return static_cast<int>(std::count_if(sequence.blocks.begin(), sequence.blocks.end(),
                                        [&](BlockId block) { return pool_.references(block) == 1; }));
}

bool Scheduler::admit(Handle sequence, Draft& draft) {
  const int blocks = ceil_div(sequence->length, block_tokens_);
  // One spare block for each sequence that will grow, so that what is admitted is not preempted straight away.
  const int spare = draft.growing + (outgrows(*sequence, blocks * block_tokens_) ? 1 : 0);
  Sequence::Needs& needs = sequence->needs;
  const auto fits = [&] { return needs.blocks + spare <= pool_.available() && needs.tokens <= draft.budget; };
  if (free_rows_.empty() || !fits()) return false;

  const std::vector<BlockId> hits = find_prefix(*sequence);
  const int cached = static_cast<int>(hits.size()) * block_tokens_;
  const int rest = sequence->length - cached;
  needs.blocks = blocks;
  for (const BlockId block : hits) needs.blocks -= pool_.references(block) > 0 ? 1 : 0;
  // A resumed sequence may have outgrown a whole step, and is then split whatever the setting.
  needs.tokens = config_.chunked_prefill || rest > capacity_.step_tokens ? 1 : rest;
  if (!fits()) return false;

  needs = {};
  running_.splice(running_.end(), waiting_, sequence);
  sequence->stage = Stage::running;
  sequence->row = free_rows_.back();
  free_rows_.pop_back();
  sequence->planned = sequence->published = cached;
  if (!std::exchange(sequence->resumed, true)) {
    sequence->cached_tokens = cached;
    counts_.prompt_tokens += sequence->length;
    counts_.cached_tokens += cached;
  }
  draft.plan.admitted.push_back({sequence->row, sequence->tokens, cached, sequence->sampling});
  for (const BlockId block : hits) {
    pool_.share(block);
    grant(*sequence, block, draft);
  }
  while (sequence->slots < sequence->length) grant(*sequence, pool_.allocate(), draft);
  add_work(sequence, draft);
  return true;
}

void Scheduler::grant(Sequence& sequence, BlockId block, Draft& draft) {
  draft.plan.blocks.push_back({.row = sequence.row, .index = static_cast<int>(sequence.blocks.size()), .block = block});
  sequence.blocks.push_back(block);
  sequence.slots += block_tokens_;
}

void Scheduler::add_work(Handle sequence, Draft& draft) {
  const int start = sequence->planned;
  const int end = start + std::min(sequence->promised - start, draft.budget);
  const bool sample = end == sequence->promised;
  const int logits = std::max(0, end - std::max(start, sequence->next_logits));
  draft.plan.work.push_back(
      {.row = sequence->row, .tokens = end - start, .length_bound = end, .sample = sample, .logits = logits});
  draft.sequences.push_back(sequence);
  draft.budget -= end - start;
  if (outgrows(*sequence, sequence->slots)) ++draft.growing;

  ++sequence->steps;
  sequence->planned = end;
  sequence->next_logits = std::max(sequence->next_logits, end);
  publish(*sequence);
  if (sample && ++sequence->promised == sequence->limit) {
    withdraw(sequence, Stage::ending);
    if (draft.short_of_blocks) draft.due_back += blocks_due_back(*sequence);
  }
}

const BlockKey& Scheduler::key(Sequence& sequence, int index) {
  std::vector<BlockKey>& keys = sequence.keys;
  while (std::ssize(keys) <= index) {
    const auto tokens = std::span(sequence.tokens).subspan(keys.size() * block_tokens_, block_tokens_);
    keys.push_back(chain_.next(keys.empty() ? chain_.root() : keys.back(), tokens));
  }
  return keys[index];
}

// Stops short of the last token, which is always run for its logits.
std::vector<BlockId> Scheduler::find_prefix(Sequence& sequence) {
  const int reusable = sequence.reads_cache ? (sequence.length - 1) / block_tokens_ : 0;
  std::vector<BlockId> hits;
  for (int index = 0; index < reusable; ++index) {
    const BlockId block = pool_.find(key(sequence, index));
    if (block == kNoBlock) break;
    hits.push_back(block);
  }
  return hits;
}

// Indexes the full blocks whose tokens are known and whose writing is planned. A reader can only come in the same step
// or a later one, and each layer stores all of a step's keys before it attends.
void Scheduler::publish(Sequence& sequence) {
  if (!config_.prefix_caching || sequence.failed) return;
  const int ready = std::min(sequence.planned, static_cast<int>(sequence.tokens.size()));
  for (; ready - sequence.published >= block_tokens_; sequence.published += block_tokens_) {
    const int index = sequence.published / block_tokens_;
    pool_.publish(sequence.blocks[index], key(sequence, index));
  }
}

std::vector<TokenEvent> Scheduler::commit(StepResult result) {
  QUIRE_CHECK(!steps_.empty() && result.rows.size() == steps_.front().size());
  const std::vector<Handle> sequences = std::move(steps_.front());
  steps_.pop_front();
  // Before anything changes, so that a bad result loses no request's last event.
  for (size_t i = 0; i < sequences.size(); ++i) QUIRE_CHECK(result.rows[i].row == sequences[i]->row);

  std::vector<TokenEvent> events;
  events.reserve(sequences.size());
  for (size_t i = 0; i < sequences.size(); ++i) {
    const auto sequence = sequences[i];
    if (result.rows[i].failed) {
      sequence->failed = true;
      for (const BlockId block : sequence->blocks) pool_.forget(block);
    }
    if (sequence->open) deliver(sequence, result.rows[i], events);
    if (--sequence->steps == 0 && sequence->stage != Stage::running) settle(sequence);
  }
  ++counts_.steps;
  return events;
}

void Scheduler::deliver(Handle sequence, RowResult& result, std::vector<TokenEvent>& events) {
  if (result.failed) {
    events.push_back({.request = sequence->id,
                      .finish = FinishReason::error,
                      .cached_tokens = sequence->cached_tokens,
                      .error = "The model's logits for this request held a NaN or an infinity."});
    close(sequence);
    return;
  }
  if (sequence->logits.empty()) {
    sequence->logits.swap(result.logits);
  } else {
    sequence->logits.insert(sequence->logits.end(), result.logits.begin(), result.logits.end());
  }
  for (size_t i = 0; i < result.tokens.size() && sequence->open; ++i) {
    const Token token = result.tokens[i];
    if (sequence->length++ == std::ssize(sequence->tokens)) sequence->tokens.push_back(token);
    ++counts_.output_tokens;

    TokenEvent& event = events.emplace_back();
    event.request = sequence->id;
    event.token = token;
    event.cached_tokens = sequence->cached_tokens;
    event.logits.swap(sequence->logits);
    if (i < result.logprobs.size()) event.logprobs = std::move(result.logprobs[i]);
    if (std::binary_search(sequence->stop_tokens.begin(), sequence->stop_tokens.end(), token)) {
      event.finish = FinishReason::stop;
    } else if (sequence->length == sequence->limit) {
      event.finish = FinishReason::length;
    }
    if (event.finish != FinishReason::none) close(sequence);
  }
  publish(*sequence);
}

// Ends an admitted sequence for its client. Results that still come for it are dropped.
void Scheduler::close(Handle sequence) {
  auto entry = open_.equal_range(sequence->id).first;
  while (&*entry->second != &*sequence) ++entry;
  open_.erase(entry);
  sequence->open = false;
  withdraw(sequence, Stage::ending);
}

// Takes an admitted sequence out of planning.
void Scheduler::withdraw(Handle sequence, Stage stage) {
  if (sequence->stage == Stage::running) leaving_.splice(leaving_.end(), running_, sequence);
  if (sequence->stage == Stage::preempted) --preempted_;
  if (stage == Stage::preempted) ++preempted_;
  sequence->stage = stage;
}

// Frees the row and blocks of a withdrawn sequence that no step names.
void Scheduler::settle(Handle sequence) {
  pool_.release(sequence->blocks);
  free_rows_.push_back(sequence->row);
  if (sequence->stage == Stage::ending) {
    QUIRE_CHECK(!sequence->open);  // or the executor left out a token
    leaving_.erase(sequence);
    return;
  }
  --preempted_;
  sequence->stage = Stage::waiting;
  sequence->blocks.clear();
  sequence->slots = sequence->planned = 0;
  const auto later = std::find_if(waiting_.begin(), waiting_.end(),
                                  [&](const Sequence& other) { return other.arrival > sequence->arrival; });
  waiting_.splice(later, leaving_, sequence);
}

}  // namespace quire
