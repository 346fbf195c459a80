#include "grammar/compiler.h"

#include <future>
#include <list>
#include <map>
#include <mutex>

#include "grammar/budget.h"
#include "grammar/matcher.h"
#include "grammar/rules.h"
#include "grammar/translate.h"
#include "grammar/xgrammar.h"

namespace quire {
namespace {

constexpr size_t kMaxSpecBytes = 1 << 20;
constexpr grammar::Budget kCompileBudget{.seconds = 10, .bytes = 512 << 20};

// A grammar whose tables take more than this gets them lazily, at the cost of some slow steps.
constexpr grammar::Budget kEagerBudget{.seconds = 2, .bytes = 256 << 20};

constexpr double kFirstMaskSeconds = 3;

std::string_view name_of(GrammarSpec::Kind kind) {
  constexpr std::string_view kNames[] = {"JSON schema", "JSON format", "regex", "choice", "grammar", "structural tag"};
  return kNames[static_cast<size_t>(kind)];
}

std::string key_of(const GrammarSpec& spec) {
  std::string key = fmt::format("{} {} {} ", static_cast<int>(spec.kind), spec.disable_any_whitespace,
                                spec.whitespace_pattern.has_value());
  const auto add = [&](std::string_view text) { key += fmt::format("{}:{}", text.size(), text); };
  add(spec.whitespace_pattern.value_or(""));
  add(spec.text);
  for (const std::string& choice : spec.choices) add(choice);
  return key;
}

// A failure is passed on as text, since waiters would share one exception object.
struct Outcome {
  std::shared_ptr<const Grammar> grammar;
  std::string error;
};

}  // namespace

struct GrammarCompiler::State {
  struct Entry {
    std::shared_future<Outcome> outcome;
    size_t bytes = 0;                               // 0 while it is being compiled, and then not in `order`
    std::list<const std::string*>::iterator place;  // in `order`
  };

  Outcome build(const GrammarSpec& spec) {
    try {
      std::call_once(indexed,
                     [&] { vocabulary = std::make_shared<grammar::Vocabulary>(tokenizer, vocab_size, stop_tokens); });
      grammar::Source source;
      std::shared_ptr<const Grammar> made;
      const auto make = [&](bool lazy) { made = std::make_shared<const Grammar>(vocabulary, source, lazy); };
      grammar::Budget whole = kCompileBudget, eager = kEagerBudget;
      if (!grammar::run_within(whole, [&] { source = grammar::translate(spec); }) ||
          (!grammar::run_within(eager, [&] { make(false); }) && !grammar::run_within(whole, [&] { make(true); }))) {
        fail("it is too complex to compile in {} seconds and {} MiB", kCompileBudget.seconds,
             kCompileBudget.bytes >> 20);
      }
      // A grammar that cannot even begin is refused here, where it holds up no other request. One that can has the
      // tables for its first mask made here.
      std::vector<uint32_t> bits(mask_words(vocab_size));
      QUIRE_CHECK(
          GrammarMatcher(made, {.allowance = std::make_shared<MaskAllowance>(1, kFirstMaskSeconds)}).fill(bits));
      return {.grammar = std::move(made)};
    } catch (const std::exception& error) {
      return {.error = fmt::format("The {} was refused: {:.1000}", name_of(spec.kind), error.what())};
    }
  }

  // Makes an entry the newest, at its present size, and drops the oldest until the rest fit.
  void record(const std::string& key, size_t size) {
    const std::scoped_lock lock(mutex);
    const auto found = entries.find(key);
    if (found == entries.end()) return;
    Entry& entry = found->second;
    if (entry.bytes > 0) order.erase(entry.place);
    entry.place = order.insert(order.end(), &found->first);
    bytes = bytes - std::exchange(entry.bytes, size) + size;
    while (bytes > max_bytes) {
      const auto oldest = entries.find(*order.front());
      bytes -= oldest->second.bytes;
      order.pop_front();
      entries.erase(oldest);
    }
  }

  const Tokenizer& tokenizer;
  int vocab_size;
  std::vector<int32_t> stop_tokens;
  size_t max_bytes;

  std::once_flag indexed;
  std::shared_ptr<const grammar::Vocabulary> vocabulary;

  std::mutex mutex;  // for all below
  std::map<std::string, Entry> entries;
  std::list<const std::string*> order;  // keys, least recently used first
  size_t bytes = 0;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab_size, std::vector<int32_t> stop_tokens,
                                 size_t cache_bytes)
    : state_(std::make_unique<State>(tokenizer, vocab_size, std::move(stop_tokens), cache_bytes)) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSpec& spec) const {
  constexpr size_t kEntryBytes = 512;
  const std::string key = key_of(spec);
  if (key.size() > kMaxSpecBytes) {
    grammar::refuse("The {} was refused: it is larger than {} MiB", name_of(spec.kind), kMaxSpecBytes >> 20);
  }
  std::promise<Outcome> promise;
  std::unique_lock lock(state_->mutex);
  const auto [entry, added] = state_->entries.try_emplace(key);
  if (added) entry->second.outcome = promise.get_future().share();
  const std::shared_future<Outcome> shared = entry->second.outcome;
  lock.unlock();

  if (added) promise.set_value(state_->build(spec));
  const Outcome& outcome = shared.get();
  state_->record(key, kEntryBytes + key.size() + (outcome.grammar ? outcome.grammar->bytes() : outcome.error.size()));
  if (!outcome.grammar) throw RequestError(outcome.error);
  return outcome.grammar;
}

size_t GrammarCompiler::cached_bytes() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->bytes;
}

}  // namespace quire
