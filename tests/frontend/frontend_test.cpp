#include "frontend/frontend.h"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <limits>
#include <map>
#include <random>
#include <set>

#include "base/error.h"
#include "frontend/output.h"
#include "frontend/request_builder.h"
#include "support/scripted_executor.h"
#include "text/utf8.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;
using Tokens = std::vector<Token>;

constexpr Token kBos = 256;
constexpr Token kEos = 257;
constexpr Token kEndOfTurn = 258;
constexpr std::string_view kFox = "brown fox";
constexpr std::string_view kMixed = "a\xF0\x9F\xA6\x8A\xFF\xE7\x8B";  // a letter, an emoji, a bad byte, a cut character

// A byte-level tokenizer that adds BOS, with a template that writes it too. Ids below 256 are bytes, and every part of
// the two texts above is a token, so that a model can write them cut in any way.
struct Model {
  Model() {
    Json vocab;
    for (int byte = 0; byte < 256; ++byte) vocab[spell(std::string(1, static_cast<char>(byte)))] = byte;
    Json added = Json::array();
    for (const char* name : {"<s>", "</s>", "<eot>"}) {
      const size_t id = vocab.size();
      vocab[name] = id;
      added.push_back({{"id", id}, {"content", name}, {"special", true}, {"normalized", false}});
    }
    for (const std::string_view text : {kFox, kMixed}) {
      for (size_t start = 0; start < text.size(); ++start) {
        for (size_t end = start + 1; end <= text.size(); ++end) {
          vocab.emplace(spell(text.substr(start, end - start)), vocab.size());
        }
      }
    }
    Json json = Json::parse(R"({
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
      "decoder": {"type": "ByteLevel"},
      "post_processor": {"type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}},
      "model": {"type": "BPE", "merges": []}})");
    json["added_tokens"] = added;
    json["model"]["vocab"] = vocab;

    std::string folder = std::filesystem::temp_directory_path() / "quire-frontend-XXXXXX";
    QUIRE_CHECK(mkdtemp(folder.data()) != nullptr);
    std::ofstream(folder + "/tokenizer.json") << json;
    std::ofstream(folder + "/tokenizer_config.json")
        << R"({"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ bos_token }}{{ messages[0].content }}"})";
    tokenizer = std::make_unique<Tokenizer>(folder);
    chat_template = ChatTemplate::load(folder);
    std::filesystem::remove_all(folder);
    capacity.vocab_size = tokenizer->vocab_size();
  }

  // As byte-level vocabularies do: each byte that does not print becomes a character from U+0100 on.
  static std::string spell(std::string_view bytes) {
    std::string spelling;
    for (const uint8_t byte : bytes) {
      const int shifted = byte <= 32 ? 256 + byte : byte == 173 ? 323 : byte >= 127 && byte <= 160 ? 162 + byte : byte;
      text::append_character(spelling, shifted);
    }
    return spelling;
  }

  std::unique_ptr<Tokenizer> tokenizer;
  ChatTemplate chat_template;
  Capacity capacity = ScriptedExecutor::small_capacity();
};

const Model& model() {
  static const Model instance;
  return instance;
}

// Calls `visit` with the start and length of each part, when bit i of `cuts` cuts after item i.
void for_each_part(size_t size, unsigned cuts, const std::function<void(size_t, size_t)>& visit) {
  for (size_t start = 0, end = 1; end <= size; ++end) {
    if (end < size && (cuts >> (end - 1) & 1) == 0) continue;
    visit(start, end - start);
    start = end;
  }
}

void append_delta(Delta& whole, const Delta& delta) {
  EXPECT_EQ(text::valid_length(delta.text), delta.text.size());
  if (delta.tokens.empty()) return;
  whole.text += delta.text;
  whole.tokens.insert(whole.tokens.end(), delta.tokens.begin(), delta.tokens.end());
  whole.finish = delta.finish;
  whole.stop_reason = delta.stop_reason;
}

// Writes `text` cut into tokens in every way, and those grouped into steps in every way. It ends with `stop_token`, or
// else at the length limit.
void expect_output(std::string_view text, Token stop_token, const OutputOptions& options, std::string_view expected,
                   FinishReason finish, const StopReason& stop_reason) {
  const OutputRules rules(*model().tokenizer, options);
  for (unsigned cuts = 0; cuts < 1U << (text.size() - 1); ++cuts) {
    std::vector<TokenEvent> events;
    for_each_part(text.size(), cuts, [&](size_t start, size_t length) {
      events.push_back({.token = *model().tokenizer->find(Model::spell(text.substr(start, length)))});
    });
    if (stop_token != kNoToken) events.push_back({.token = stop_token});
    events.back().finish = stop_token != kNoToken ? FinishReason::stop : FinishReason::length;

    std::set<Tokens> counted;
    for (unsigned steps = 0; steps < 1U << (events.size() - 1); ++steps) {
      Output output(rules, Tokens{'x'});
      Delta whole;
      for_each_part(events.size(), steps, [&](size_t start, size_t length) {
        append_delta(whole, output.add(std::span(events).subspan(start, length)));
      });
      ASSERT_EQ(whole.text, expected) << "cuts " << cuts << ", steps " << steps;
      ASSERT_EQ(whole.finish, finish);
      ASSERT_TRUE(whole.stop_reason == stop_reason);
      counted.insert(whole.tokens);
    }
    ASSERT_EQ(counted.size(), 1U);
  }
}

TEST(Output, T4_HoldsUnfinishedCharactersAndReplacesBadBytes) {
  expect_output(kMixed, kNoToken, {}, "a🦊\uFFFD\uFFFD", FinishReason::length, {});
  expect_output(kMixed, kEos, {}, "a🦊\uFFFD\uFFFD", FinishReason::stop, {});
  expect_output(kMixed, kNoToken, {.stop = {"🦊"}}, "a", FinishReason::stop, "🦊");
  expect_output(kMixed, kNoToken, {.stop = {"🦋"}}, "a🦊\uFFFD\uFFFD", FinishReason::length, {});
}

TEST(Output, T6_NoPartOfAStopStringLeaks) {
  expect_output(kFox, kNoToken, {.stop = {"own fox"}}, "br", FinishReason::stop, "own fox");
  expect_output(kFox, kEos, {.stop = {"rown fo", "wn", "own"}}, "br", FinishReason::stop, "own");
  expect_output(kFox, kEos, {.stop = {"n f"}, .include_stop_str_in_output = true}, "brown f", FinishReason::stop,
                "n f");
}

TEST(Output, T6_HeldTextIsReleasedAtTheEnd) {
  expect_output(kFox, kEos, {.stop = {"own foxes"}}, kFox, FinishReason::stop, {});
  expect_output(kFox, kNoToken, {.stop = {"own foxes"}}, kFox, FinishReason::length, {});
}

TEST(Output, AStopTokenIsNamedAndAddsNoTextUnlessAsked) {
  expect_output("fox", '!', {}, "fox", FinishReason::stop, Token{'!'});
  expect_output("fox", '!', {.include_stop_str_in_output = true}, "fox!", FinishReason::stop, Token{'!'});
  expect_output("fox", kEos, {.include_stop_str_in_output = true, .skip_special_tokens = false}, "fox</s>",
                FinishReason::stop, {});
}

TEST(Output, L3_LogprobsAreFiniteAndHaveRealBytes) {
  const OutputRules rules(*model().tokenizer, {});
  const Logprobs logprobs{.logprob = -1, .top = {{0xF0, -std::numeric_limits<float>::infinity()}}};
  std::vector<TokenEvent> events;
  for (const Token token : {0xC3, 0xA9, int{'x'}}) events.push_back({.token = token, .logprobs = logprobs});
  const Delta delta = Output(rules, Tokens{'x'}).add(events);
  ASSERT_EQ(delta.scores.size(), 3U);
  EXPECT_EQ(delta.scores[0].chosen.bytes, "\xC3");
  EXPECT_EQ(delta.scores[0].top[0].bytes, "\xF0");
  EXPECT_EQ(delta.scores[0].top[0].logprob, -9999);
  EXPECT_EQ(delta.scores[2].text_offset, 1);
}

TEST(StopFilter, T6_HoldsOnlyWhatCouldBeginAMatch) {
  std::mt19937 random(1);
  const auto word = [&](size_t longest) {
    std::string text(1 + random() % longest, 'a');
    for (char& letter : text) letter = "aab"[random() % 3];
    return text;
  };
  for (int round = 0; round < 5000; ++round) {
    const std::vector<StopString> stops{StopString(word(4) + word(5)), StopString(word(4) + word(5))};
    StopFilter filter(stops, false);
    std::string seen;
    std::string out;
    for (bool matched = false; !matched && seen.size() < 40;) {
      const std::string piece = word(3);
      matched = filter.add(piece, out) != nullptr;
      size_t match = 0;
      size_t held = 0;
      for (size_t i = 0; i < piece.size() && match == 0; ++i) {
        seen += piece[i];
        held = 0;
        for (const StopString& stop : stops) {
          if (seen.ends_with(stop.text())) match = std::max(match, stop.text().size());
          for (size_t size = held + 1; size < stop.text().size(); ++size) {
            if (seen.ends_with(stop.text().substr(0, size))) held = size;
          }
        }
      }
      ASSERT_EQ(matched, match > 0);
      ASSERT_EQ(out, seen.substr(0, seen.size() - (matched ? match : held)));
    }
  }
}

// Quadratic work here would be 10^12 steps.
TEST(StopFilter, T6_TakesLinearTime) {
  constexpr size_t kLength = 1'000'000;
  const std::vector<StopString> stops{StopString(std::string(kLength, 'a') + "b")};
  StopFilter filter(stops, false);
  std::string out;
  for (size_t i = 0; i < 2 * kLength; ++i) filter.add("a", out);
  EXPECT_NE(filter.add("b", out), nullptr);
  EXPECT_EQ(out.size(), kLength);
}

BuiltRequests build(const GenerationRequest& request, const FrontendConfig& config = {}) {
  return RequestBuilder(*model().tokenizer, model().chat_template, model().capacity, config).build(request, 100);
}

TEST(RequestBuilder, T3_AChatGetsOneBosAndSoDoesAText) {
  const Conversation chat{std::make_shared<Json>(Json::parse(R"([{"role": "user", "content": "hi"}])"))};
  EXPECT_EQ(build({.prompts = {chat}}).prompts[0], (Tokens{kBos, 'h', 'i'}));
  EXPECT_EQ(build({.prompts = {"hi"}}).prompts[0], (Tokens{kBos, 'h', 'i'}));
  EXPECT_EQ(build({.prompts = {Tokens{'h', 'i'}}}).prompts[0], (Tokens{'h', 'i'}));
  EXPECT_EQ(build({.prompts = {chat}, .add_special_tokens = true}).prompts[0], (Tokens{kBos, kBos, 'h', 'i'}));
  EXPECT_EQ(build({.prompts = {"hi"}, .add_special_tokens = false}).prompts[0], (Tokens{'h', 'i'}));
}

TEST(RequestBuilder, ChoicesGetSuccessiveSeeds) {
  const auto seeds = [](std::optional<uint64_t> seed) {
    std::vector<uint64_t> all;
    for (const Request& choice : build({.prompts = {"a", "a"}, .n = 2, .seed = seed}).choices) {
      all.push_back(choice.sampling.seed);
    }
    return all;
  };
  EXPECT_EQ(seeds(7), (std::vector<uint64_t>{7, 8, 7, 8}));
  EXPECT_EQ(seeds({}), (std::vector<uint64_t>{100, 101, 102, 103}));
}

TEST(RequestBuilder, TheRequestBeatsTheModelsDefaultsButNotItsCap) {
  const FrontendConfig config{.sampling = {.temperature = 0.5, .top_k = 9, .max_tokens = 20, .max_tokens_cap = 30}};
  const Request plain = build({.prompts = {"a"}}, config).choices[0];
  EXPECT_EQ(std::tuple(plain.sampling.temperature, plain.sampling.top_k, plain.max_tokens), std::tuple(0.5F, 9, 20));
  const Request own = build({.prompts = {"a"}, .max_tokens = 40, .temperature = 1e-9, .top_k = -1}, config).choices[0];
  EXPECT_EQ(std::tuple(own.sampling.temperature, own.sampling.top_k, own.max_tokens), std::tuple(0.01F, 0, 30));
  EXPECT_EQ(build({.prompts = {"a"}}).choices[0].max_tokens, model().capacity.model_len);
}

TEST(RequestBuilder, BadDefaultsAreReportedAtStart) {
  testing::internal::CaptureStderr();
  build({.prompts = {"a"}}, {.sampling = {.repetition_penalty = 1.1F}});
  EXPECT_NE(testing::internal::GetCapturedStderr().find("repetition_penalty to 1.1"), std::string::npos);
  EXPECT_THROW(RequestBuilder(*model().tokenizer, model().chat_template, model().capacity, {.sampling = {.top_p = 0}}),
               Error);
}

struct Collector final : Listener {
  void on_start(const std::vector<PromptInfo>&) override {}
  void on_delta(const Delta& delta, const Usage& so_far, bool last) override {
    append_delta(choices[delta.choice], delta);
    usage = so_far;
    if (last) done.set_value();
  }
  void on_failure(const Failure& reason) override {
    failure = reason;
    done.set_value();
  }

  std::map<int, Delta> choices;
  Usage usage;
  std::optional<Failure> failure;
  std::promise<void> done;
};

// Its model repeats the prompt.
class FrontendTest : public testing::Test {
 protected:
  std::shared_ptr<Collector> generate(GenerationRequest request) {
    auto collector = std::make_shared<Collector>();
    const std::future<void> done = collector->done.get_future();
    frontend_.generate(std::move(request), collector);
    done.wait();
    return collector;
  }

  ScriptedExecutor executor_{model().capacity, {.next_token = [](const ScriptedExecutor::Context& context) {
                               return context.history[context.history.size() - context.given];
                             }}};
  Frontend frontend_{*model().tokenizer, model().chat_template, executor_, {.eos_tokens = {kEndOfTurn, 99999}}};
};

TEST_F(FrontendTest, T7_EveryEndTokenStops) {
  const auto result = generate({.prompts = {Tokens{'a', kEos, 'b'}, Tokens{'c', kEndOfTurn, 'd'}}});
  EXPECT_EQ(result->choices[0].text, "a");
  EXPECT_TRUE(result->choices[0].stop_reason == StopReason{});
  EXPECT_EQ(result->choices[1].text, "c");
  EXPECT_TRUE(result->choices[1].stop_reason == StopReason{kEndOfTurn});
  EXPECT_EQ(result->usage.prompt_tokens, 6);
  EXPECT_EQ(result->usage.completion_tokens, 4);
}

TEST_F(FrontendTest, T7_IgnoreEosLeavesOnlyTheRequestsOwnStops) {
  const auto result = generate({.prompts = {Tokens{'a', kEos, 'b', kEndOfTurn, 'c', 'd', 'e'}},
                                .output = {.stop_token_ids = {'d'}, .ignore_eos = true}});
  EXPECT_EQ(result->choices[0].text, "abc");
  EXPECT_TRUE(result->choices[0].stop_reason == StopReason{Token{'d'}});
}

TEST_F(FrontendTest, T6_AMatchEndsOneChoiceAndItsCount) {
  const auto result = generate({.prompts = {"the brown fox!", "the red fox"},
                                .add_special_tokens = false,
                                .max_tokens = 22,
                                .output = {.stop = {"own fox"}}});
  EXPECT_EQ(result->choices[0].text, "the br");
  EXPECT_EQ(result->choices[1].text, "the red foxthe red fox");
  EXPECT_EQ(result->usage.completion_tokens, 13 + 22);
}

TEST_F(FrontendTest, RefusesOnceClosed) {
  frontend_.close();
  EXPECT_EQ(generate({.prompts = {"a"}})->failure->kind, Failure::Kind::unavailable);
}

}  // namespace
}  // namespace quire
