#include "grammar/matcher.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "grammar/budget.h"
#include "grammar/xgrammar.h"

namespace quire {
namespace {

constexpr double kMaxStartSeconds = 3;    // not on the engine's thread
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
      : grammar(std::move(shared)), vocabulary(*grammar->vocabulary), options(std::move(given)) {
    std::erase_if(options.stop_tokens, [&](int32_t token) { return token < 0 || token >= vocabulary.size; });
    if (!options.allowance) options.allowance = std::make_shared<MaskAllowance>();
    failed = !grammar::run_within(budget, [&] { cursor = std::make_unique<grammar::Cursor>(*grammar); });
    if (options.start_after.empty()) return;
    whole_ends = vocabulary.containing(options.start_after);
    free = options.optional_opener.empty();
    if (!free) opened = 0;
  }

  // All work on the cursor goes through here. After a failure there is none.
  void spend(FunctionRef<void()> work) {
    MaskAllowance& allowance = *options.allowance;
    const double before = budget.seconds = allowance.left;
    failed = failed || allowance.overdrawn || !grammar::run_within(budget, work) || budget.seconds < 0;
    allowance.left -= before - budget.seconds;
    if (failed) allowance.overdrawn = true;
  }

  std::string_view text_of(int32_t token) const {
    const std::string_view text = vocabulary.text(token);
    const bool skipped = options.skip_special_tokens && std::ranges::binary_search(vocabulary.special_tokens, token);
    return skipped && text != options.start_after && text != options.optional_opener ? std::string_view() : text;
  }

  // What `text` holds after the end of the free part, if it ends that.
  std::optional<std::string_view> past_end(std::string_view text) const {
    const size_t found = (recent + std::string(text)).find(options.start_after);
    if (found == std::string::npos) return {};
    return text.substr(found + options.start_after.size() - recent.size());
  }

  // The cursor must be at its start.
  bool fits_free_text(std::string_view text) {
    const std::string_view answer = past_end(text).value_or("");
    if (answer.empty()) return true;
    const bool fits = cursor->advance(answer);
    cursor->reset();
    return fits;
  }

  bool follow_free_text(std::string_view text) {
    if (const auto answer = past_end(text)) {
      free = !answer->empty() && !cursor->advance(*answer);
      return !free;
    }
    recent += text;
    recent.erase(0, recent.size() - std::min(recent.size(), options.start_after.size() - 1));
    return true;
  }

  // The tokens that would end the free part and go on against the grammar.
  std::vector<int32_t> overruns() {
    std::vector<int32_t> tokens = whole_ends;
    const std::string_view end = options.start_after;
    for (size_t held = 1; held <= recent.size(); ++held) {
      if (!recent.ends_with(end.substr(0, held))) continue;
      std::ranges::copy(vocabulary.starting_with(end.substr(held)), std::back_inserter(tokens));
    }
    std::erase_if(tokens, [&](int32_t token) { return fits_free_text(text_of(token)); });
    return tokens;
  }

  std::string_view rest_of_opener() const {
    return std::string_view(options.optional_opener).substr(opened.value_or(0));
  }

  // The tokens that a mask allows for the opener's sake. An opener that is a token is offered only whole, since that is
  // what a thinking budget counts from.
  std::vector<int32_t> opening_tokens() const {
    const std::string_view rest = rest_of_opener();
    std::vector<int32_t> tokens = vocabulary.starting_with(rest);
    std::erase_if(tokens, [&](int32_t token) { return text_of(token).empty() || holds(whole_ends, token); });
    if (opened == 0 && !tokens.empty() && text_of(tokens[0]) == rest) return {tokens[0]};
    for (size_t length = 1; length < rest.size(); ++length) {
      const std::string_view part = rest.substr(0, length);
      const std::vector<int32_t> longer = vocabulary.starting_with(part);
      if (!longer.empty() && text_of(longer[0]) == part) tokens.push_back(longer[0]);
    }
    return tokens;
  }

  // A grammar may itself allow the opener's text, also after white space. That opens the free part all the same.
  bool follow_opener(int32_t token) {
    const bool follows = on_grammar && follow_grammar(token);
    if (!follows && !holds(opening_tokens(), token)) return false;
    on_grammar = follows;
    std::string_view text = text_of(token);
    if (opened == 0) text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
    const std::string_view rest = rest_of_opener();
    if (text.starts_with(rest)) {
      opened.reset();
      cursor->reset();
      on_grammar = free = true;
      return follow_free_text(text.substr(rest.size()));
    }
    opened = !finished && rest.starts_with(text) ? std::optional(opened.value_or(0) + text.size()) : std::nullopt;
    return true;
  }

  bool follow_grammar(int32_t token) {
    const bool own_stop = holds(options.stop_tokens, token), model_stop = holds(vocabulary.stop_tokens, token);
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
    for (const int32_t token : vocabulary.stop_tokens) put(bits, token, complete);

    // A stop token that is also text is held back, unless nothing else can follow.
    needs_own_stop = false;
    if (options.stop_tokens.empty()) return;
    std::vector<uint32_t> narrower(bits.begin(), bits.end());
    for (const int32_t token : options.stop_tokens) put(narrower, token, complete);
    needs_own_stop = !allows_any(narrower);
    if (!needs_own_stop) std::ranges::copy(narrower, bits.begin());
  }

  std::shared_ptr<const Grammar> grammar;
  const grammar::Vocabulary& vocabulary;
  MatcherOptions options;
  std::unique_ptr<grammar::Cursor> cursor;
  grammar::Budget budget{kMaxStartSeconds, kMaxBytes};

  bool free = false;
  std::vector<int32_t> whole_ends;  // the tokens that hold all of `start_after`
  std::string recent;               // the last free bytes, too few to hold it
  std::optional<size_t> opened;     // while the output may yet be the opener: how much of it has come
  bool on_grammar = true;           // false while the output can only be the opener
  bool needs_own_stop = false;
  bool finished = false;
  bool failed = false;
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> grammar, MatcherOptions options)
    : state_(std::make_unique<State>(std::move(grammar), std::move(options))) {}

GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::accept(int32_t token) {
  State& state = *state_;
  bool follows = false;
  state.spend([&] {
    follows = state.free     ? state.follow_free_text(state.text_of(token))
              : state.opened ? state.follow_opener(token)
                             : state.follow_grammar(token);
  });
  return follows || state.failed;  // the next `fill` tells of a failure
}

bool GrammarMatcher::fill(std::span<uint32_t> bits) {
  State& state = *state_;
  const int vocab_size = state.vocabulary.size;
  QUIRE_CHECK(bits.size() >= mask_words(vocab_size));
  MaskAllowance& allowance = *state.options.allowance;
  allowance.left += std::min(allowance.per_mask, allowance.most - allowance.left);
  std::vector<int32_t> overruns;
  if (state.free) state.spend([&] { overruns = state.overruns(); });
  if (state.free && !state.failed && overruns.empty()) return false;

  std::ranges::fill(bits, 0U);
  bits = bits.first(mask_words(vocab_size));
  if (state.free) {
    std::ranges::fill(bits, ~0U);
    for (const int32_t token : overruns) put(bits, token, false);
  } else if (state.on_grammar) {
    state.spend([&] { state.fill_from_grammar(bits); });
  }
  if (state.failed) fail("The grammar is too complex to follow within the limits on time and memory");
  if (state.opened) {
    for (const int32_t token : state.opening_tokens()) put(bits, token, true);
  }
  if (vocab_size % 32 != 0) bits.back() &= (1U << (vocab_size % 32)) - 1;
  if (!allows_any(bits)) fail("The model has no token that continues the grammar");
  return true;
}

bool GrammarMatcher::finished() const { return state_->finished; }

}  // namespace quire
