#include "grammar/automaton.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

namespace quire::grammar {
namespace {

constexpr size_t kMaxNodes = 50'000, kMaxStates = 4096;
constexpr char32_t kFirstSurrogate = 0xD800, kPastSurrogates = 0xE000, kPastCharacters = 0x110000;

[[noreturn]] void too_large() {
  refuse("a lookahead, or two patterns for one string, cannot be enforced with more than {} states", kMaxStates);
}

// One nondeterministic automaton for each condition, side by side.
class Automata {
 public:
  using Nodes = std::vector<int>;  // ascending

  explicit Automata(const std::vector<Condition>& conditions) {
    for (const Condition& condition : conditions) {
      Part& part = parts_.emplace_back(Part{.wanted = condition.wanted, .ended = add({})});
      part.matched = add({.characters = &anything_, .next = {part.ended + 1}});
      starts_.push_back(build(condition.regex, part.matched));
      part.past = static_cast<int>(nodes_.size());
    }
  }

  // Both give nothing if a condition can no longer be met.
  std::optional<Nodes> start() const { return close(starts_, true); }
  std::optional<Nodes> after(const Nodes& from, char32_t character) const {
    const auto holds = [&](const auto& range) { return range.first <= character && character <= range.second; };
    Nodes reached;
    for (const int id : from) {
      const Node& node = nodes_[id];
      if (node.characters != nullptr && std::ranges::any_of(*node.characters, holds)) reached.push_back(node.next[0]);
    }
    return close(std::move(reached), false);
  }

  bool accepts(const Nodes& nodes) const {
    return std::ranges::all_of(parts_, [&](const Part& part) {
      return part.wanted ==
             (std::ranges::binary_search(nodes, part.ended) || std::ranges::binary_search(nodes, part.matched));
    });
  }

  // All characters from one of these up to the next lead to the same nodes.
  std::vector<char32_t> boundaries(const Nodes& nodes) const {
    std::set<char32_t> found{0, kFirstSurrogate, kPastSurrogates, kPastCharacters};
    for (const int id : nodes) {
      if (nodes_[id].characters == nullptr) continue;
      for (const auto& [first, last] : *nodes_[id].characters) found.insert({first, last + 1});
    }
    return {found.begin(), found.end()};
  }

 private:
  struct Node {
    const Characters* characters = nullptr;  // null if `next` is reached without one
    Nodes next;
    bool only_at_start = false;
  };

  // A condition's nodes are those from `ended` up to `past`.
  struct Part {
    bool wanted = true;
    int ended = 0;    // it matches if the text ends here
    int matched = 0;  // it matches whatever follows
    int past = 0;
  };

  int add(Node node) {
    if (nodes_.size() == kMaxNodes) too_large();
    nodes_.push_back(std::move(node));
    return static_cast<int>(nodes_.size()) - 1;
  }

  // The node from which a match of `regex` leads to `next`.
  int build(const Regex& regex, int next) {
    using Kind = Regex::Kind;
    if (regex.kind == Kind::character) return add({.characters = &regex.characters, .next = {next}});
    if (regex.kind == Kind::start) return add({.next = {next}, .only_at_start = true});
    if (regex.kind == Kind::end) return parts_.back().ended;
    if (regex.kind == Kind::choice) {
      Node fork;
      for (const Regex& part : regex.parts) fork.next.push_back(build(part, next));
      return add(std::move(fork));
    }
    int first = next;
    if (regex.kind == Kind::sequence) {
      for (size_t i = regex.parts.size(); i > 0; --i) first = build(regex.parts[i - 1], first);
      return first;
    }
    const Regex& part = regex.parts[0];
    if (regex.max_count == kUnbounded) {
      first = add({.next = {next}});
      const int again = build(part, first);
      nodes_[first].next.push_back(again);
    } else {
      for (int64_t i = regex.min_count; i < regex.max_count; ++i) first = add({.next = {next, build(part, first)}});
    }
    for (int64_t i = 0; i < regex.min_count; ++i) first = add({.next = {build(part, first)}});
    return first;
  }

  std::optional<Nodes> close(Nodes pending, bool at_start) const {
    std::set<int> reached;
    while (!pending.empty()) {
      const Node& node = nodes_[pending.back()];
      const bool added = reached.insert(pending.back()).second;
      pending.pop_back();
      if (added && node.characters == nullptr && (at_start || !node.only_at_start)) {
        pending.insert(pending.end(), node.next.begin(), node.next.end());
      }
    }
    Nodes kept;
    for (const Part& part : parts_) {
      const size_t before = kept.size();
      if (reached.contains(part.matched)) {
        if (!part.wanted) return {};
        kept.push_back(part.matched);
        continue;
      }
      std::copy_if(reached.lower_bound(part.ended), reached.lower_bound(part.past), std::back_inserter(kept),
                   [&](int id) { return id == part.ended || nodes_[id].characters != nullptr; });
      if (part.wanted && kept.size() == before) return {};
    }
    return kept;
  }

  Characters anything_ = complement({});
  std::vector<Node> nodes_;
  std::vector<Part> parts_;
  Nodes starts_;
};

}  // namespace

int add_intersection(Rules& rules, const std::vector<Condition>& conditions, int64_t shortest, int64_t longest,
                     bool in_json) {
  const Automata automata(conditions);
  std::map<std::pair<Automata::Nodes, int64_t>, int> states;  // by nodes and length
  std::vector<decltype(states)::const_iterator> pending;
  const auto rule_of = [&](const Automata::Nodes& nodes, int64_t length) {
    const auto [state, added] = states.try_emplace({nodes, longest < kUnbounded ? length : std::min(length, shortest)});
    if (!added) return state->second;
    if (states.size() > kMaxStates) too_large();
    pending.emplace_back(state);
    return state->second = rules.add();
  };
  const auto start = automata.start();
  const int root = start ? rule_of(*start, 0) : rules.add();
  while (!pending.empty()) {
    const auto& [nodes, length] = pending.back()->first;
    const int rule = pending.back()->second;
    pending.pop_back();
    if (length >= shortest && automata.accepts(nodes)) rules.extend(rule, {literal(in_json ? "\"" : "")});
    if (length == longest) continue;
    std::map<int, Characters> ways;
    const std::vector<char32_t> bounds = automata.boundaries(nodes);
    for (size_t i = 0; i + 1 < bounds.size(); ++i) {
      if (bounds[i] >= kFirstSurrogate && bounds[i] < kPastSurrogates) continue;
      if (const auto next = automata.after(nodes, bounds[i])) {
        ways[rule_of(*next, length + 1)].emplace_back(bounds[i], bounds[i + 1] - 1);
      }
    }
    for (const auto& [next, characters] : ways) rules.extend(rule, {one_of(characters, in_json), next});
  }
  return root;
}

}  // namespace quire::grammar
