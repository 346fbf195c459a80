#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "kv/grouped_cache.h"
#include "scheduler/policy.h"
#include "scheduler/sequence.h"
#include "step/executor.h"

namespace quire {

struct SchedulerConfig {
  bool prefix_caching = true;
  bool chunked_prefill = true;
  SchedulingPolicy policy = SchedulingPolicy::fcfs;
};

struct SchedulerCounts {
  int64_t steps = 0;  // committed
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;  // this and the next two count a request once, at its first admission
  int64_t cached_tokens = 0;
  int64_t prefix_queries = 0;  // the prompt tokens of requests that may read the prefix cache
  int64_t output_tokens = 0;
};

struct ConstrainedRow {
  RequestId request = 0;
  Row row = 0;
};

// Decides who runs how many tokens in each step; docs/scheduling.md has the policy. It has no thread, clock or device:
// the same calls give the same plans. Every plan must be run, since later ones count on what it writes.
class Scheduler {
 public:
  Scheduler(Capacity capacity, SchedulerConfig config);

  // `request` must have passed `check_request`. Of its grammar, only whether it has one matters here.
  void add(Request request);

  // The request gets no further event. An unknown or finished id is ignored.
  void cancel(RequestId id);

  // Ends an open request that has been admitted, and gives its last event.
  TokenEvent abort(RequestId id, std::string reason);

  // With no step in flight. False, with nothing changed, if sequences are running and must not be preempted.
  bool reset_prefix_cache(bool reset_running);

  // Nothing if no sequence can run until a request arrives or a step in flight is committed. `now` only becomes the
  // TokenEvent::scheduled of the requests that leave the queue.
  std::optional<StepPlan> plan(std::chrono::steady_clock::time_point now = {});

  // The open requests with a grammar that sample in the newest step in flight.
  std::vector<ConstrainedRow> constrained_rows() const;

  // Whether one of those has a token in an older step in flight, which its mask depends on.
  bool masks_await_tokens() const;

  // Takes the result of the oldest step in flight.
  std::vector<TokenEvent> commit(StepResult result);

  int in_flight() const { return static_cast<int>(steps_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int running() const { return static_cast<int>(open_.size()) - waiting(); }
  int used_blocks() const { return cache_.held(); }
  const SchedulerCounts& counts() const { return counts_; }

 private:
  using Queue = std::list<Sequence>;
  using Handle = Queue::iterator;  // stays valid as a sequence moves between queues
  struct Draft;

  struct Step {
    std::vector<Handle> sequences;  // of each Work
    std::vector<int> ends;          // the position after each, if some group has a window
  };

  void plan_running(Draft& draft);
  bool grow(Handle sequence, Draft& draft);
  bool make_room(Handle sequence, int blocks, Draft& draft);
  void note_shortage(Draft& draft) const;
  Handle next_victim();
  bool admit(Handle sequence, Draft& draft);
  void add_work(Handle sequence, Draft& draft);
  int chunk_end(const Sequence& sequence, const Draft& draft) const;

  const BlockKey& key(Sequence& sequence, int index);
  BlockTable find_prefix(Sequence& sequence);
  void publish(Sequence& sequence);

  void deliver(Handle sequence, RowResult& result, std::vector<TokenEvent>& events);
  void preempt(Handle sequence);
  void close(Handle sequence);
  void withdraw(Handle sequence, Sequence::Stage stage);
  void settle(Handle sequence);

  Capacity capacity_;
  SchedulerConfig config_;
  int block_tokens_;
  GroupedCache cache_;
  KeyChain chain_;
  std::vector<Row> free_rows_;

  Queue waiting_;                          // in no order
  std::map<Sequence::Rank, Handle> line_;  // of `waiting_`
  Queue running_;                          // by admission, so only the last can be in the middle of its prompt
  Queue leaving_;                          // preempted or ending, and named by a step in flight
  std::unordered_multimap<RequestId, Handle> open_;
  std::deque<Step> steps_;           // in flight, oldest first
  std::vector<Handle> constrained_;  // see `constrained_rows`; closed ones too
  int preempted_ = 0;                // of `leaving_`
  int64_t arrivals_ = 0;
  SchedulerCounts counts_;
};

}  // namespace quire
