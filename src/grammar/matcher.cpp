#include "grammar/matcher.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "grammar/budget.h"
#include "grammar/xgrammar.h"

namespace quire {
namespace {

// Every request in a step waits for the slowest mask, so a grammar is given up if it needs this long for one token, or
// on average.
constexpr double kMaxTokenSeconds = 3, kMeanTokenSeconds = 0.25;
constexpr int64_t kMaxBytes = 512 << 20;  // over a whole output

bool holds(const std::vector<int32_t>& tokens, int32_t token) { return std::ranges::count(tokens, token) > 0; }

void put(std::span<uint32_t> bits, int32_t token, bool allowed) {
  uint32_t& word = bits[static_cast<size_t>(token) / 32];
  const uint32_t bit = 1U << (token % 32);
  word = allowed ? word | bit : word & ~bit;
}

bool allows_any(std::span<const uint32_t> bits) {
  return std::ranges::any_of(bits, [](uint32_t word) { return word != 0; });
}

}  // namespace

struct GrammarMatcher::State {
  State(std::shared_ptr<const Grammar> shared, MatcherOptions given)
      : grammar(std::move(shared)), options(std::move(given)) {
    const auto unknown = [&](int32_t token) { return token < 0 || token >= grammar->vocab_size; };
    std::erase_if(options.stop_tokens, unknown);
    QUIRE_CHECK(std::ranges::none_of(options.optional_opener, unknown));
    spend([&] { cursor = std::make_unique<grammar::Cursor>(*grammar); });
    if (options.start_after.empty()) return;
    free = options.optional_opener.empty();
    if (!free) opened = 0;
  }

  // All work on the cursor goes through here. After a failure there is none.
  void spend(FunctionRef<void()> work) { failed = failed || !grammar::run_within(budget, work); }

  void follow_free_text(int32_t token) {
    if (recent.size() == options.start_after.size()) recent.erase(recent.begin());
    recent.push_back(token);
    free = recent != options.start_after;
  }

  bool follow_grammar(int32_t token) {
    const bool own_stop = holds(options.stop_tokens, token), model_stop = holds(grammar->stop_tokens, token);
    if (finished) return own_stop || model_stop;
    if ((own_stop || model_stop) && cursor->complete()) return finished = true;
    if (model_stop || (own_stop && !needs_own_stop) || std::ranges::binary_search(grammar->banned_tokens, token)) {
      return false;
    }
    return cursor->advance(token);
  }

  void fill_from_grammar(std::span<uint32_t> bits) {
    if (!finished) cursor->fill(bits);
    for (const int32_t token : grammar->banned_tokens) put(bits, token, false);
    const bool complete = cursor->complete();
    for (const int32_t token : grammar->stop_tokens) put(bits, token, complete);

    // A stop token that is also text is held back, unless nothing else can follow.
    needs_own_stop = false;
    if (options.stop_tokens.empty()) return;
    std::vector<uint32_t> narrower(bits.begin(), bits.end());
    for (const int32_t token : options.stop_tokens) put(narrower, token, complete);
    needs_own_stop = !allows_any(narrower);
    if (!needs_own_stop) std::ranges::copy(narrower, bits.begin());
  }

  std::shared_ptr<const Grammar> grammar;
  MatcherOptions options;
  std::unique_ptr<grammar::Cursor> cursor;
  grammar::Budget budget{kMaxTokenSeconds, kMaxBytes};

  bool free = false;
  std::vector<int32_t> recent;   // the last free tokens
  std::optional<size_t> opened;  // while the output may yet be the opener: how much of it has come
  bool on_grammar = true;        // false while the output can only be the opener
  bool needs_own_stop = false;
  bool finished = false;
  bool failed = false;
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> grammar, MatcherOptions options)
    : state_(std::make_unique<State>(std::move(grammar), std::move(options))) {}

GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::accept(int32_t token) {
  State& state = *state_;
  if (state.free) {
    state.follow_free_text(token);
    return true;
  }
  const bool opens = state.opened && state.options.optional_opener[*state.opened] == token;
  bool follows = false;
  state.spend([&] { follows = state.on_grammar && state.follow_grammar(token); });
  if (state.failed) return true;  // the next `fill` says so
  if (!opens && !follows) return false;
  state.on_grammar = follows;
  state.opened = opens ? std::optional(state.opened.value_or(0) + 1) : std::nullopt;
  if (state.opened == state.options.optional_opener.size()) {
    state.opened.reset();
    state.spend([&] { state.cursor->reset(); });
    state.on_grammar = state.free = true;
  }
  return true;
}

bool GrammarMatcher::fill(std::span<uint32_t> bits) {
  State& state = *state_;
  if (state.free) return false;
  const int vocab_size = state.grammar->vocab_size;
  QUIRE_CHECK(bits.size() >= mask_words(vocab_size));
  std::ranges::fill(bits, 0U);
  bits = bits.first(mask_words(vocab_size));

  state.budget.seconds = std::min(state.budget.seconds + kMeanTokenSeconds, kMaxTokenSeconds);
  if (state.on_grammar) state.spend([&] { state.fill_from_grammar(bits); });
  if (state.failed) fail("The grammar is too complex to follow within the limits on time and memory");
  if (state.opened) put(bits, state.options.optional_opener[*state.opened], true);
  if (vocab_size % 32 != 0) bits.back() &= (1U << (vocab_size % 32)) - 1;
  if (!allows_any(bits)) fail("The model has no token that continues the grammar");
  return true;
}

bool GrammarMatcher::finished() const { return state_->finished; }

}  // namespace quire
