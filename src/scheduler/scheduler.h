#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kv/block_pool.h"
#include "scheduler/sequence.h"
#include "step/executor.h"

namespace quire {

struct SchedulerConfig {
  bool prefix_caching = true;
  bool chunked_prefill = true;
};

struct SchedulerCounts {
  int64_t steps = 0;  // committed
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;  // this and the next count a request once, at its first admission
  int64_t cached_tokens = 0;
  int64_t output_tokens = 0;
};

// Decides who runs how many tokens in each step; docs/scheduling.md has the policy. It has no thread, clock or device:
// the same calls give the same plans. Every plan must be run, since later ones count on what it writes.
class Scheduler {
 public:
  Scheduler(Capacity capacity, SchedulerConfig config);

  // `request` must have passed `check_request`.
  void add(Request request);

  // The request gets no further event. An unknown or finished id is ignored.
  void cancel(RequestId id);

  // Nothing if no sequence can run until a request arrives or a step in flight is committed.
  std::optional<StepPlan> plan();

  // Takes the result of the oldest step in flight.
  std::vector<TokenEvent> commit(StepResult result);

  int in_flight() const { return static_cast<int>(steps_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int running() const { return static_cast<int>(open_.size()) - waiting(); }
  int used_blocks() const { return pool_.held(); }
  const SchedulerCounts& counts() const { return counts_; }

  // The requests that are owed a last event.
  std::vector<RequestId> open_requests() const;

 private:
  using Queue = std::list<Sequence>;
  using Handle = Queue::iterator;  // stays valid as a sequence moves between queues
  struct Draft;

  void plan_running(Draft& draft);
  bool grow(Handle sequence, Draft& draft);
  bool admit(Handle sequence, Draft& draft);
  void add_work(Handle sequence, Draft& draft);
  void grant(Sequence& sequence, BlockId block, Draft& draft);
  int blocks_due_back(const Sequence& sequence) const;

  const BlockKey& key(Sequence& sequence, int index);
  std::vector<BlockId> find_prefix(Sequence& sequence);
  void publish(Sequence& sequence);

  void deliver(Handle sequence, RowResult& result, std::vector<TokenEvent>& events);
  void close(Handle sequence);
  void withdraw(Handle sequence, Sequence::Stage stage);
  void settle(Handle sequence);

  Capacity capacity_;
  SchedulerConfig config_;
  int block_tokens_;
  BlockPool pool_;
  KeyChain chain_;
  std::vector<Row> free_rows_;

  Queue waiting_;  // by arrival
  Queue running_;  // by arrival, so only the last can be in the middle of its prompt
  Queue leaving_;  // preempted or ending, and named by a step in flight
  std::unordered_multimap<RequestId, Handle> open_;
  std::deque<std::vector<Handle>> steps_;  // in flight, oldest first: the sequence of each Work
  int preempted_ = 0;                      // of `leaving_`
  int64_t arrivals_ = 0;
  SchedulerCounts counts_;
};

}  // namespace quire
