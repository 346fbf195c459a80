#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "grammar/mask_filler.h"
#include "scheduler/scheduler.h"

namespace quire {

// The matchers of a scheduler's open requests. Whatever goes wrong in one ends its request alone.
class Grammars {
 public:
  // `threads` fill the masks, the caller among them.
  Grammars(Scheduler& scheduler, int vocab_size, int threads);

  // Each goes with the scheduler's call of the same name.
  void add(const Request& request);
  void cancel(RequestId id) { matchers_.erase(id); }

  // Gives a committed step's tokens to the matchers. An event becomes its request's last if the grammar is complete, or
  // refuses the token.
  void accept(std::vector<TokenEvent>& events);

  // For the newest step in flight, once the scheduler's masks await no tokens. Valid until the next call. A request
  // whose mask cannot be made gets its last event in `failures`.
  const TokenMasks& masks(std::vector<TokenEvent>& failures);

  size_t size() const { return matchers_.size(); }

 private:
  Scheduler& scheduler_;
  size_t words_;  // of one mask
  MaskFiller filler_;
  std::unordered_map<RequestId, std::shared_ptr<GrammarMatcher>> matchers_;
  TokenMasks masks_;
};

}  // namespace quire
