#pragma once

namespace quire {

// Calls `action`, which must not throw, when its scope ends.
template <class Action>
struct OnExit {
  Action action;
  ~OnExit() { action(); }
};

}  // namespace quire
