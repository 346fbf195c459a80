#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <vector>

#include "selftest/fixture.h"
#include "selftest/rules_reference.h"

namespace quire::test {
namespace {

void pack(const RuleCase& c, RowRules& rules) {
  rules.prompt_length = static_cast<int32_t>(c.prompt.size());
  rules.min_length = rules.prompt_length + c.min_tokens;
  rules.repetition_penalty = c.repetition;
  rules.frequency_penalty = c.frequency;
  rules.presence_penalty = c.presence;
  rules.thinking_budget = c.budget;
  std::ranges::fill(rules.words, 3);  // a valid token, so that reading past a list is a wrong answer and not a crash
  int32_t used = 1;
  const auto add = [&](const Tokens& words) {
    const RowRules::List list{used, static_cast<int32_t>(words.size())};
    std::ranges::copy(words, rules.words + used);
    used += list.count + 1;
    return list;
  };
  Tokens bias_tokens, bias_values, bad_tokens, bad_ends;
  for (const auto& [token, bias] : c.bias) {
    bias_tokens.push_back(token);
    bias_values.push_back(std::bit_cast<int32_t>(bias));
  }
  for (const Tokens& word : c.bad_words) {
    bad_tokens.insert(bad_tokens.end(), word.begin(), word.end());
    bad_ends.push_back(static_cast<int32_t>(bad_tokens.size()));
  }
  rules.thinking_end = add(c.end);
  rules.bad_ends = add(bad_ends);
  rules.bias_values = add(bias_values);
  rules.allowed = add(c.allowed);
  rules.bad_tokens = add(bad_tokens);
  rules.stop_tokens = add(c.stops);
  rules.bias_tokens = add(bias_tokens);
  rules.thinking_start = add(c.start);
}

void expect_row(const std::string& what, ConstRow got, ConstRow want, double allowed) {
  int64_t faults = 0;
  size_t first = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    const bool close = std::isfinite(want[i]) && std::abs(got[i] - want[i]) <= allowed * (1 + std::abs(want[i]));
    if (got[i] != want[i] && !close && faults++ == 0) first = i;
  }
  if (faults > 0) {
    report(fmt::format("{}: {} of {} wrong, first token {}: {} for {}", what, faults, want.size(), first, got[first],
                       want[first]));
  }
}

// Runs the cases as one batch, checks it against the reference, and returns the adjusted logits.
Matrix expect_adjusted(Backend& backend, int vocabulary, const std::vector<RuleCase>& cases, bool with_rules = true) {
  Device device(backend);
  Random random;
  const int64_t count = std::ssize(cases);
  const int64_t mask_words = ceil_div(vocabulary, 32);
  int64_t max_len = 0;
  for (const RuleCase& c : cases) max_len = std::max(max_len, std::ssize(c.prompt) + std::ssize(c.output) + 1);
  const Tokens rows = random.permutation(static_cast<int>(count) + 1);
  Tokens tokens(rows.size() * max_len, 2);
  Tokens lengths(rows.size());
  std::vector<RowRules> rules(rows.size());
  auto* mask_of = static_cast<int32_t*>(device.host(count * 4));
  auto* masks = static_cast<uint32_t*>(device.host(count * mask_words * 4));

  const Matrix logits = random.matrix(count, vocabulary, DType::f32, 3);
  AdjustLogitsArgs args{.logits = device.input(logits, DType::f32), .rows = device.array(rows)};
  for (int64_t i = 0; i < count; ++i) {
    const Tokens history = cases[i].history();
    std::ranges::copy(history, tokens.begin() + rows[i] * max_len);
    lengths[rows[i]] = static_cast<int32_t>(history.size());
    pack(cases[i], rules[rows[i]]);
    const auto& allows = cases[i].mask;
    mask_of[i] = allows ? static_cast<int32_t>(count - 1 - i) : -1;
    if (!allows) continue;
    uint32_t* mask = masks + mask_of[i] * mask_words;
    std::fill_n(mask, mask_words, 0);
    for (const int32_t token : *allows) mask[token / 32] |= 1U << token % 32;
    args.mask_of = mask_of;
    args.masks = masks;
  }
  args.tables = {.tokens = device.array(tokens),
                 .lengths = device.array(lengths),
                 .max_len = static_cast<int>(max_len),
                 .rules = device.array(rules)};
  if (with_rules) args.adjusted = device.output(count, vocabulary, DType::f32);
  // A second run must find nothing that the first left behind.
  backend.adjust_logits(args);
  backend.adjust_logits(args);

  const Matrix masked = device.read(args.logits);
  Matrix adjusted = with_rules ? device.read(args.adjusted) : Matrix();
  for (int64_t i = 0; i < count; ++i) {
    const RuleCase& c = cases[i];
    const std::vector<double> want =
        c.mask ? only(logits[i], *c.mask) : std::vector(logits[i].begin(), logits[i].end());
    const std::string what = fmt::format("'{}' after {} + {} tokens", c.name, c.prompt.size(), c.output.size());
    expect_row(what + ", logits", masked[i], want, 0);
    if (with_rules) expect_row(what + ", adjusted", adjusted[i], apply_rules(want, c), 1e-5);
  }
  EXPECT_TRUE(device.read(args.tables.tokens, std::ssize(tokens)) == tokens) << "the token table changed";
  return adjusted;
}

const std::vector<std::string> kRules = {"mask",     "allowed",   "bias",       "repetition", "frequency",
                                         "presence", "bad_words", "min_tokens", "thinking"};

// Half of all tokens come from a few, so that the rules meet on them.
RuleCase random_case(Random& random, int vocabulary, int length, const std::set<std::string>& rules) {
  const Tokens few = {0, 1, 2, 3, 31, 32, 33, vocabulary / 2, vocabulary - 2, vocabulary - 1};
  const auto some = [&](int count) {
    Tokens tokens(count);
    for (int32_t& token : tokens) token = random.below(2) == 0 ? few[random.below(10)] : random.below(vocabulary);
    return tokens;
  };
  const int most = std::min(vocabulary / 2, 1024);
  RuleCase c{.name = fmt::to_string(fmt::join(rules, " ")), .prompt = some(1 + random.below(length))};
  c.output = some(length - static_cast<int>(c.prompt.size()));
  if (rules.contains("mask")) {
    const Tokens tokens = some(std::min(vocabulary / 3, 3000));
    c.mask.emplace(tokens.begin(), tokens.end());
  }
  if (rules.contains("allowed")) c.allowed = some(most);
  if (rules.contains("bias")) {
    for (const int32_t token : some(most)) c.bias[token] = static_cast<float>(random.below(200) - 100) / 8;
  }
  if (rules.contains("repetition")) c.repetition = random.below(3) == 0 ? 0.7F : 1.3F;
  if (rules.contains("frequency")) c.frequency = random.below(3) == 0 ? -0.25F : 0.6F;
  if (rules.contains("presence")) c.presence = random.below(3) == 0 ? -0.5F : 1.1F;
  if (rules.contains("bad_words")) {
    const Tokens history = c.history();
    for (int i = 0; i < most / 4; ++i) {
      Tokens word(history.end() - std::min(length, random.below(15)), history.end());
      if (!word.empty() && i % 2 == 0) word[random.below(static_cast<int>(word.size()))] = random.below(vocabulary);
      word.push_back(some(1)[0]);
      c.bad_words.push_back(word);
    }
  }
  c.stops = some(most / 4);
  if (rules.contains("min_tokens")) c.min_tokens = static_cast<int>(c.output.size()) + 1;
  if (rules.contains("thinking")) {
    c.start = {c.prompt.end() - std::min<int64_t>(3, std::ssize(c.prompt)), c.prompt.end()};
    c.end = {c.history().back(), some(1)[0], 7, 8};
    c.budget = random.below(static_cast<int>(c.output.size()) * 3 / 2 + 1);
  }
  return c;
}

TEST_P(UntypedOps, RulesAloneAndInPairs) {
  for (const auto& [vocabulary, length] : {std::pair{50, 3}, {64, 40}, {1003, 1500}, {gpu() ? 152064 : 4099, 300}}) {
    std::vector<RuleCase> cases;
    for (size_t i = 0; i < kRules.size(); ++i) {
      cases.push_back(random_case(random_, vocabulary, length, {}));
      for (size_t j = i; j < kRules.size(); ++j) {
        cases.push_back(random_case(random_, vocabulary, length, {kRules[i], kRules[j]}));
      }
    }
    expect_adjusted(backend(), vocabulary, cases);
  }
}

TEST_P(UntypedOps, RulesAllTogetherAfterLongHistories) {
  for (const int vocabulary : {50, 152064, AdjustLogitsArgs::kMaxVocabulary}) {
    std::set<std::string> rules(kRules.begin(), kRules.end());
    std::vector<RuleCase> cases;
    for (const char* dropped : {"", "thinking", "allowed", "mask"}) {
      rules.erase(dropped);
      cases.push_back(random_case(random_, vocabulary, 20000, rules));
    }
    expect_adjusted(backend(), vocabulary, cases);
  }
}

TEST_P(UntypedOps, RulesMasksOrRulesWithoutTheOther) {
  for (const int vocabulary : {50, 64, 32001}) {
    const RuleCase penalized = random_case(random_, vocabulary, 30, {"repetition"});
    expect_adjusted(backend(), vocabulary, {penalized, {.name = "none"}});
    expect_adjusted(backend(), vocabulary,
                    {random_case(random_, vocabulary, 5, {"mask"}),
                     penalized,
                     {.name = "empty mask", .mask = std::set<int32_t>{}},
                     {.name = "last token", .mask = std::set{vocabulary - 1}}},
                    false);
  }
}

// Each case names what is left of tokens 0 to 9, so these check the reference too.
TEST_P(UntypedOps, RulesAtTheirEdges) {
  const std::string all = "0123456789";
  const auto thinking = [](const char* name, const Tokens& prompt, const Tokens& output, int budget) {
    return RuleCase{
        .name = name, .prompt = prompt, .output = output, .budget = budget, .start = {4, 5}, .end = {6, 6, 7, 8}};
  };
  const auto with = [](RuleCase c, const auto& change) {
    change(c);
    return c;
  };
  Tokens long_thought(19000, 1);
  long_thought.push_back(6);
  const std::vector<std::pair<RuleCase, std::string>> table = {
      {{.name = "one-token bad word, no output", .bad_words = {{0}, {9}}}, "12345678"},
      {{.name = "bad word begun in the prompt", .prompt = {1, 2}, .output = {3}, .bad_words = {{2, 3, 4}}}, all},
      {{.name = "bad word is the whole output", .output = {2, 3}, .bad_words = {{2, 3, 4}, {2, 5}}}, "012356789"},
      {{.name = "one short of min_tokens", .output = {1}, .min_tokens = 2, .stops = {0, 9, 0}}, "12345678"},
      {{.name = "at min_tokens", .output = {1, 1}, .min_tokens = 2, .stops = {0, 9}}, all},
      {{.name = "only stops allowed", .allowed = {3, 4, 3}, .min_tokens = 2, .stops = {3, 4, 4}}, "34"},
      {{.name = "only a stop in the mask", .mask = std::set{3}, .min_tokens = 2, .stops = {3, 4}}, "3"},
      {{.name = "a stop and a bad word", .allowed = {3, 5}, .bad_words = {{5}}, .min_tokens = 2, .stops = {3}}, "3"},
      {{.name = "a stop and one other", .allowed = {3, 5}, .min_tokens = 2, .stops = {3, 3}}, "5"},
      {{.name = "bias on what is not allowed", .allowed = {3}, .bias = {{4, 100}}}, "3"},
      {{.name = "mask and allowed apart", .mask = std::set{1}, .allowed = {2}}, ""},
      {thinking("no start", {4}, {1, 5, 1}, 0), all},
      {thinking("budget 0", {4, 5}, {}, 0), "6"},
      {thinking("under budget", {4, 5}, {1, 1}, 3), all},
      {thinking("at budget, partly in the prompt", {4, 5, 1}, {1, 1}, 3), "6"},
      {thinking("start across the prompt's end", {1, 4}, {5, 1}, 1), "6"},
      {thinking("end begun", {4, 5}, {1, 6, 6}, 1), "7"},
      {thinking("end begun twice over", {4, 5}, {6, 6, 6}, 1), "7"},
      {thinking("end all but done", {4, 5}, {6, 6, 7}, 3), "8"},
      {thinking("end broken off", {4, 5}, {6, 6, 7, 1}, 1), "6"},
      {thinking("just ended", {4, 5}, {6, 6, 7, 8}, 1), all},
      {thinking("ended earlier", {4, 5}, {6, 6, 7, 8, 1, 6}, 1), all},
      {thinking("second thought, under budget", {4, 5, 1, 1, 1}, {4, 5, 1}, 2), all},
      {thinking("second thought, at budget", {4, 5, 6, 6, 7, 8}, {4, 5, 1, 1}, 2), "6"},
      {thinking("long thought", {1, 4, 5}, long_thought, 19001), "6"},
      {thinking("long thought, under budget", {1, 4, 5}, long_thought, 19002), all},
      {{.name = "end's prefix inside start", .prompt = {4, 5}, .budget = 0, .start = {4, 5}, .end = {5, 9}}, "5"},
      {with(thinking("end beats the other rules", {4, 5, 6}, {1}, 1),
            [](RuleCase& c) {
              c.allowed = {1};
              c.bad_words = {{6}};
              c.bias = {{6, -100}};
              c.repetition = 2;
            }),
       "6"},
      {with(thinking("mask beats the end", {4, 5}, {1}, 1), [](RuleCase& c) { c.mask = std::set{1, 2}; }), "12"},
  };
  std::vector<RuleCase> cases;
  cases.reserve(table.size());
  for (const auto& [c, left] : table) cases.push_back(c);
  const Matrix adjusted = expect_adjusted(backend(), 50, cases);
  for (int64_t i = 0; i < adjusted.rows; ++i) {
    std::string left;
    for (int token = 0; token < 10; ++token) left += adjusted[i][token] > -kInfinity ? std::to_string(token) : "";
    if (left != table[i].second) report(fmt::format("'{}' leaves {} for {}", cases[i].name, left, table[i].second));
  }
}

}  // namespace
}  // namespace quire::test
