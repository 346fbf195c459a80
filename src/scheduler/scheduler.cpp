#include "scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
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

uint64_t filter_bit(Token token) { return uint64_t{1} << (static_cast<uint32_t>(token) % 64); }

// Why the output ends with its newest token, if it does. Called once for each token.
FinishReason finish_of(Sequence& sequence, Token token) {
  if ((sequence.stop_filter & filter_bit(token)) != 0 && std::ranges::binary_search(sequence.stop_tokens, token)) {
    return FinishReason::stop;
  }
  if (sequence.length == sequence.limit) return FinishReason::length;
  if (sequence.repetition) {
    const auto output = std::span(sequence.tokens).first(sequence.length).subspan(sequence.prompt_length);
    if (sequence.repetition->repeats(output) && std::ssize(output) >= sequence.sampling.rules.min_tokens) {
      return FinishReason::repetition;
    }
  }
  return FinishReason::none;
}

TokenEvent error_event(const Sequence& sequence, std::string reason) {
  TokenEvent event{.request = sequence.id,
                   .finish = FinishReason::error,
                   .cached_tokens = sequence.cached_tokens,
                   .error = std::move(reason)};
  if (sequence.length == sequence.prompt_length) event.scheduled = sequence.scheduled;
  return event;
}

}  // namespace

// A plan in the making.
struct Scheduler::Draft {
  StepPlan plan;
  std::vector<Handle> sequences;    // of plan.work
  std::vector<Handle> constrained;  // those of them that sample under a grammar
  std::chrono::steady_clock::time_point now;
  Handle next;      // the running sequence to visit next
  int budget = 0;   // tokens left
  int growing = 0;  // running sequences that will need another block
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
  sequence.rank = {config_.policy == SchedulingPolicy::priority ? request.priority : 0, arrivals_++};
  sequence.constrained = request.grammar != nullptr;
  sequence.limit = length_limit(request, capacity_);
  sequence.prompt_length = sequence.length = sequence.promised = static_cast<int>(request.prompt.size());
  sequence.reads_cache =
      config_.prefix_caching && request.logits != Logits::all && request.sampling.prompt_logprobs < 0;
  if (config_.prefix_caching) sequence.root = chain_.salted_root(request.cache_salt);
  if (request.repetition.max_size > 0) {
    sequence.repetition = std::make_unique<RepetitionWatch>(request.repetition, sequence.limit - sequence.length);
  }
  sequence.sampling = std::move(request.sampling);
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
  for (const Token token : sequence.stop_tokens) sequence.stop_filter |= filter_bit(token);
  const auto added = waiting_.insert(waiting_.end(), std::move(sequence));
  line_.emplace_hint(line_.end(), added->rank, added);
  open_.emplace(request.id, added);
}

void Scheduler::cancel(RequestId id) {
  const auto found = open_.find(id);
  if (found == open_.end()) return;
  const Handle sequence = found->second;
  if (sequence->stage == Stage::waiting) {
    open_.erase(found);
    line_.erase(sequence->rank);
    waiting_.erase(sequence);
    return;
  }
  close(sequence);
  if (sequence->steps == 0) settle(sequence);
}

TokenEvent Scheduler::abort(RequestId id, std::string reason) {
  const auto found = open_.find(id);
  QUIRE_CHECK(found != open_.end());
  TokenEvent event = error_event(*found->second, std::move(reason));
  cancel(id);
  return event;
}

bool Scheduler::reset_prefix_cache(bool reset_running) {
  QUIRE_CHECK(steps_.empty());
  if (!running_.empty() && !reset_running) return false;
  while (!running_.empty()) preempt(running_.begin());
  pool_.forget_idle();
  return true;
}

std::optional<StepPlan> Scheduler::plan(std::chrono::steady_clock::time_point now) {
  Draft draft{.now = now, .budget = capacity_.step_tokens};
  draft.plan.work.reserve(running_.size());
  draft.sequences.reserve(running_.size());
  plan_running(draft);
  // A newcomer must not take the blocks that others wait for, nor pass a preempted sequence.
  bool admitting = !draft.short_of_blocks && preempted_ == 0;
  while (admitting && !line_.empty()) admitting = admit(line_.begin()->second, draft);
  if (draft.sequences.empty()) return std::nullopt;
  steps_.push_back(std::move(draft.sequences));
  constrained_ = std::move(draft.constrained);
  return std::move(draft.plan);
}

std::vector<ConstrainedRow> Scheduler::constrained_rows() const {
  std::vector<ConstrainedRow> rows;
  for (const auto& sequence : constrained_) {
    if (sequence->open) rows.push_back({sequence->id, sequence->row});
  }
  return rows;
}

bool Scheduler::masks_await_tokens() const {
  return std::ranges::any_of(
      constrained_, [](Handle sequence) { return sequence->open && sequence->promised > sequence->length + 1; });
}

void Scheduler::plan_running(Draft& draft) {
  draft.next = running_.begin();
  while (draft.next != running_.end() && draft.budget > 0) {
    const auto sequence = draft.next++;
    if (sequence->promised <= sequence->slots || grow(sequence, draft)) add_work(sequence, draft);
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
    // A victim that has work in this draft keeps it, and leaves as it would from a step in flight.
    const auto victim = next_victim();
    if (victim == draft.next) ++draft.next;
    preempt(victim);
    if (victim->stage == Stage::preempted) draft.due_back += blocks_due_back(*victim);
    if (sequence->stage != Stage::running) return false;
  }
  grant(*sequence, pool_.allocate(), draft);
  return true;
}

Scheduler::Handle Scheduler::next_victim() {
  // Without priorities, the order of admission is that of arrival.
  if (config_.policy == SchedulingPolicy::fcfs) return std::prev(running_.end());
  return std::ranges::max_element(running_, {}, &Sequence::rank);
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
  line_.erase(sequence->rank);
  running_.splice(running_.end(), waiting_, sequence);
  sequence->stage = Stage::running;
  sequence->row = free_rows_.back();
  free_rows_.pop_back();
  sequence->planned = sequence->published = cached;
  if (!std::exchange(sequence->resumed, true)) {
    sequence->cached_tokens = cached;
    counts_.prompt_tokens += sequence->length;
    counts_.cached_tokens += cached;
    if (sequence->reads_cache) counts_.prefix_queries += sequence->length;
    sequence->scheduled = draft.now;
  }
  draft.plan.admitted.push_back({sequence->row, sequence->tokens, cached, sequence->sampling, sequence->prompt_length});
  if (sequence->sampling.rules.min_tokens > 0) draft.plan.admitted.back().stop_tokens = sequence->stop_tokens;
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
  const bool prompt = start < sequence->prompt_length;
  int end = start + std::min(sequence->promised - start, draft.budget);
  if (capacity_.batch_invariant) end = std::min(end, prompt ? sequence->prompt_length : start + Capacity::kOutputChunk);
  const bool sample = end == sequence->promised;
  const int logits = std::max(0, end - std::max(start, sequence->next_logits));
  // The first event takes the prompt's scores with it, so a sequence that resumes after that needs none.
  const bool scoring = sequence->length == sequence->prompt_length && sequence->sampling.prompt_logprobs >= 0;
  const int scores = scoring ? std::max(0, std::min(end, sequence->prompt_length - 1) - start) : 0;
  draft.plan.work.push_back({.row = sequence->row,
                             .tokens = end - start,
                             .length_bound = end,
                             .sample = sample,
                             .logits = logits,
                             .scores = scores,
                             .prompt = prompt});
  if (sample && sequence->constrained) draft.constrained.push_back(sequence);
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
    const int start = static_cast<int>(keys.size()) * block_tokens_;
    const auto tokens = std::span(sequence.tokens).subspan(start, block_tokens_);
    const int outputs = std::clamp(start + block_tokens_ - sequence.prompt_length, 0, block_tokens_);
    keys.push_back(
        chain_.next(keys.empty() ? sequence.root : keys.back(), tokens, capacity_.batch_invariant ? outputs : 0));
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
  if (steps_.empty()) constrained_.clear();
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
    events.push_back(error_event(*sequence,
                                 "The model's logits for this request held a NaN or an infinity, or its sampling "
                                 "parameters ruled out every token."));
    close(sequence);
    return;
  }
  if (sequence->logits.empty()) {
    sequence->logits.swap(result.logits);
  } else {
    sequence->logits.insert(sequence->logits.end(), result.logits.begin(), result.logits.end());
  }
  std::ranges::move(result.scores, std::back_inserter(sequence->scores));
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
    if (sequence->length == sequence->prompt_length + 1) {
      event.prompt_logprobs.swap(sequence->scores);
      event.scheduled = sequence->scheduled;
    }
    event.finish = finish_of(*sequence, token);
    if (event.finish != FinishReason::none) close(sequence);
  }
  publish(*sequence);
}

void Scheduler::preempt(Handle sequence) {
  ++counts_.preemptions;
  withdraw(sequence, Stage::preempted);
  if (sequence->steps == 0) settle(sequence);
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
  sequence->scores.clear();  // a prompt that was half scored starts again
  waiting_.splice(waiting_.end(), leaving_, sequence);
  line_.emplace(sequence->rank, sequence);
}

}  // namespace quire
