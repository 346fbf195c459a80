#include "frontend/frontend.h"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <limits>
#include <map>
#include <random>
#include <set>
#include <thread>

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
constexpr std::string_view kThought = "<think>hm, é</think>So: ";
constexpr std::string_view kCall = R"({"name": "f", "arguments": {"a": 12}})";

// A byte-level tokenizer that adds BOS, with a template that writes it too. Ids below 256 are bytes, and every part of
// the texts above is a token, so that a model can write them cut in any way.
struct Model {
  Model() {
    nlohmann::json vocab;
    for (int byte = 0; byte < 256; ++byte) vocab[spell(std::string(1, static_cast<char>(byte)))] = byte;
    Json added = Json::array();
    for (const char* name : {"<s>", "</s>", "<eot>", "<tool_call>", "</tool_call>"}) {
      const size_t id = vocab.size();
      vocab[name] = id;
      added.push_back({{"id", id}, {"content", name}, {"special", true}, {"normalized", false}});
    }
    for (const std::string_view text : {kFox, kMixed, kThought, kCall}) {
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
    json["model"]["vocab"] = Json::parse(vocab.dump());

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

// A choice's deltas, joined. In `text`, reasoning opens with "[R]", a call with "[C]", its arguments with "[A]", and
// content after any of them with "[T]".
struct Whole : Delta {
  std::string text;
  ParsedDelta::Kind kind = ParsedDelta::Kind::content;
};

void append_delta(Whole& whole, const Delta& delta) {
  for (const ParsedDelta& piece : delta.pieces) {
    EXPECT_FALSE(piece.text.empty());
    EXPECT_EQ(text::valid_length(piece.text), piece.text.size());
    if (std::exchange(whole.kind, piece.kind) != piece.kind) {
      whole.text += {'[', "RTCA"[static_cast<int>(piece.kind)], ']'};
    }
    whole.text += piece.text;
  }
  if (delta.tokens.empty()) return;
  whole.finish_is_tool_calls = delta.finish_is_tool_calls;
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
      Whole whole;
      for_each_part(events.size(), steps, [&](size_t start, size_t length) {
        output.add(std::span(events).subspan(start, length));
        append_delta(whole, output.take());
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
  Output output(rules, Tokens{'x'});
  output.add(events);
  const Delta delta = output.take();
  ASSERT_EQ(delta.scores.size(), 3U);
  EXPECT_EQ(delta.scores[0].chosen.bytes, "\xC3");
  EXPECT_EQ(delta.scores[0].top[0].bytes, "\xF0");
  EXPECT_EQ(delta.scores[0].top[0].logprob, -9999);
  EXPECT_EQ(delta.scores[2].text_offset, 1);
}

// The tokens of `text`, cut at random.
void write_cut(std::string_view text, std::mt19937& random, std::vector<TokenEvent>& events) {
  const size_t longest = 1 + random() % text.size();
  while (!text.empty()) {
    const std::string_view part = text.substr(0, 1 + random() % longest);
    events.push_back({.token = *model().tokenizer->find(Model::spell(part))});
    text.remove_prefix(part.size());
  }
}

// Every three bytes of the output serve as the stop string in turn. What comes out must be what the parser makes of the
// text before that string, given at once. The call's markers are special tokens, which are otherwise skipped.
TEST(Output, P1_StopStringsAndParsersGiveOneResultHoweverTheOutputIsCut) {
  const Json tools = Json::parse(R"([{"type": "function", "function": {"name": "f"}}])");
  const OutputFormat format(
      {.tool_parser = "hermes", .reasoning_parser = "qwen3", .tools = &tools, .tool_choice = ToolChoice::automatic},
      "");
  const std::string text = fmt::format("{}<tool_call>{}</tool_call>", kThought, kCall);
  std::mt19937 random(1);
  for (size_t at = 0; at <= text.size(); ++at) {
    const std::string stop = at < text.size() ? text.substr(at, 3) : "</tool_call>!";
    if (text::valid_length(stop) != stop.size()) continue;
    OutputParser parser(format);
    Whole expected;
    append_delta(expected, {.pieces = parser.feed(text.substr(0, text.find(stop)))});
    append_delta(expected, {.pieces = parser.finish()});
    if (at == text.size()) {
      ASSERT_EQ(expected.text, R"([R]hm, é[T]So:[C]f[A]{"a": 12})");
    }

    const OutputRules rules(*model().tokenizer, {.stop = {stop}}, format);
    for (int round = 0; round < 100; ++round) {
      std::vector<TokenEvent> events;
      write_cut(kThought, random, events);
      events.push_back({.token = *model().tokenizer->find("<tool_call>")});
      write_cut(kCall, random, events);
      events.push_back({.token = *model().tokenizer->find("</tool_call>")});
      events.push_back({.token = kEos, .finish = FinishReason::stop});

      Output output(rules, Tokens{'x'});
      Whole whole;
      for (std::span<const TokenEvent> left = events; !output.finished();) {
        const size_t step = std::min<size_t>(1 + random() % 4, left.size());
        output.add(left.first(step));
        left = left.subspan(step);
        if (output.finished() || random() % 2 == 0) append_delta(whole, output.take());
      }
      ASSERT_EQ(whole.text, expected.text) << "stop " << stop;
      ASSERT_EQ(whole.finish_is_tool_calls, parser.calls() > 0);
    }
  }
}

TEST(Output, AStopStringThatEndsWithinMinTokensIsPassedOver) {
  const auto text = [](int min_tokens) {
    OutputRules rules(*model().tokenizer, {.stop = {"aba"}});
    rules.min_tokens = min_tokens;
    Output output(rules, Tokens{'x'});
    std::vector<TokenEvent> events;
    for (const char letter : std::string_view("xababax")) events.push_back({.token = letter});
    events.back().finish = FinishReason::length;
    output.add(events);
    Whole whole;
    append_delta(whole, output.take());
    return whole.text;
  };
  EXPECT_EQ(text(3), "x");
  EXPECT_EQ(text(4), "xab");
  EXPECT_EQ(text(6), "xababax");
}

TEST(Output, L1_PromptOffsetsLeaveOutWhatTheTokenizerAdded) {
  const PromptInfo prompt{{kBos, 0xC3, 0xA9, 'x'}, "éx"};
  std::vector<int64_t> offsets;
  for (const TokenScores& each : score_prompt(*model().tokenizer, prompt, std::vector<Logprobs>(3))) {
    offsets.push_back(each.text_offset);
  }
  EXPECT_EQ(offsets, (std::vector<int64_t>{0, 0, 0, 1}));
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
  EXPECT_EQ(build({.prompts = {chat}}).prompts[0].tokens, (Tokens{kBos, 'h', 'i'}));
  EXPECT_EQ(build({.prompts = {"hi"}}).prompts[0].tokens, (Tokens{kBos, 'h', 'i'}));
  EXPECT_EQ(build({.prompts = {Tokens{'h', 'i'}}}).prompts[0].tokens, (Tokens{'h', 'i'}));
  EXPECT_EQ(build({.prompts = {chat}, .add_special_tokens = true}).prompts[0].tokens, (Tokens{kBos, kBos, 'h', 'i'}));
  EXPECT_EQ(build({.prompts = {"hi"}, .add_special_tokens = false}).prompts[0].tokens, (Tokens{'h', 'i'}));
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

TEST(RequestBuilder, TheModelsPenaltiesAreDefaults) {
  const FrontendConfig config{.sampling = {.repetition_penalty = 1.5, .presence_penalty = 1, .frequency_penalty = -1}};
  const auto penalties = [&](const GenerationRequest& request) {
    const LogitRules rules = build(request, config).choices[0].sampling.rules;
    return std::tuple(rules.repetition_penalty, rules.presence_penalty, rules.frequency_penalty);
  };
  EXPECT_EQ(penalties({.prompts = {"a"}, .temperature = 0}), std::tuple(1.5F, 1.0F, -1.0F));
  EXPECT_EQ(penalties({.prompts = {"a"}, .repetition_penalty = 1, .frequency_penalty = 0, .presence_penalty = 0}),
            std::tuple(1.0F, 0.0F, 0.0F));
}

TEST(FrontendConfig, BadValuesAreRefusedWithoutAModel) {
  EXPECT_NO_THROW(check_frontend_config({}));
  for (const FrontendConfig& config : std::vector<FrontendConfig>{{.sampling = {.top_p = 0}},
                                                                  {.sampling = {.repetition_penalty = 0}},
                                                                  {.chat = {.tool_call_parser = "none"}},
                                                                  {.chat = {.reasoning_parser = "none"}},
                                                                  {.chat = {.enable_auto_tool_choice = true}},
                                                                  {.chat = {.tool_strict_level = "high"}},
                                                                  {.chat = {.content_format = "html"}},
                                                                  {.chat = {.default_template_kwargs = "[]"}},
                                                                  {.chat = {.reasoning_end = "done"}},
                                                                  {.stream_interval = 0}}) {
    EXPECT_THROW(check_frontend_config(config), Error);
  }
}

Conversation chat_with_tools(ToolChoice choice, bool strict = false, const std::string& content = "hi") {
  const auto body = std::make_shared<Json>(Json::parse(fmt::format(
      R"([[{{"role": "user", "content": "{}"}}], [{{"function": {{"name": "f", "strict": {}}}}}]])", content, strict)));
  return {.messages = {body, &body->at(0)}, .options = {.tools = &body->at(1)}, .tool_choice = choice};
}

const FrontendConfig kParsers{
    .chat = {.tool_call_parser = "hermes", .reasoning_parser = "qwen3", .enable_auto_tool_choice = true}};

TEST(RequestBuilder, AGrammarWaitsForTheThoughtThatThePromptAllows) {
  const auto waits = [](const Prompt& prompt, const FrontendConfig& config = kParsers) {
    const MatcherOptions options = build({.prompts = {prompt}, .grammar = GrammarSpec{}}, config).grammar->options[0];
    return options.optional_opener + options.start_after;
  };
  EXPECT_EQ(waits(chat_with_tools(ToolChoice::none)), "<think></think>");
  EXPECT_EQ(waits(chat_with_tools(ToolChoice::none, false, "<think>")), "</think>");
  EXPECT_EQ(waits(chat_with_tools(ToolChoice::none, false, "<think></think>")), "");
  EXPECT_EQ(waits("hi"), "");
  EXPECT_EQ(waits("hi<think>"), "</think>");

  FrontendConfig at_once = kParsers;
  at_once.structured_outputs.enable_in_reasoning = true;
  EXPECT_EQ(waits("hi<think>", at_once), "");
  EXPECT_THROW(build({.prompts = {"hi<think>"}, .thinking_token_budget = 5, .grammar = GrammarSpec{}}, at_once),
               RequestError);
}

TEST(RequestBuilder, TheStrictLevelDecidesWhetherAnAutomaticCallIsConstrained) {
  FrontendConfig config = kParsers;
  EXPECT_FALSE(build({.prompts = {chat_with_tools(ToolChoice::automatic)}}, config).grammar);
  EXPECT_TRUE(build({.prompts = {chat_with_tools(ToolChoice::automatic, true)}}, config).grammar);
  for (const char* level : {"function", "parameter"}) {
    config.chat.tool_strict_level = level;
    const std::string tag = build({.prompts = {chat_with_tools(ToolChoice::automatic)}}, config).grammar->spec.text;
    EXPECT_EQ(tag.find(R"("additionalProperties":false)") != std::string::npos, level[0] == 'p');
  }
}

TEST(RequestBuilder, TheChatFlagsReachTheTemplate) {
  const auto rendered = [](const std::string& source, ChatConfig config) {
    Conversation chat = chat_with_tools(ToolChoice::none);
    chat.chat_template = source;
    config.trust_request_chat_template = true;
    return build({.prompts = {chat}, .return_prompt_text = true}, {.chat = config}).prompts[0].text;
  };
  EXPECT_EQ(rendered("{{ mood }}", {.default_template_kwargs = R"({"mood": "calm"})"}), "calm");
  EXPECT_EQ(rendered("{{ tools is none }}", {}), "False");
  EXPECT_EQ(rendered("{{ tools is none }}", {.exclude_tools_when_tool_choice_none = true}), "True");
  EXPECT_EQ(rendered("{{ messages[0].content is string }}", {.content_format = "string"}), "True");
  EXPECT_EQ(rendered("{{ messages[0].content is string }}", {.content_format = "openai"}), "False");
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

  std::map<int, Whole> choices;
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

struct Recorder final : Observer {
  void on_tokens(const ChoiceRecord&, int count, std::optional<std::chrono::steady_clock::duration> gap) override {
    (gap ? later_tokens : first_tokens) += count;
  }
  void on_choice_end(const ChoiceRecord& choice, ChoiceRecord::End end) override { ends.emplace_back(choice, end); }
  void on_prompt_end(int n, int longest) override { prompt_end.set_value({n, longest}); }

  int first_tokens = 0;
  int later_tokens = 0;
  std::vector<std::pair<ChoiceRecord, ChoiceRecord::End>> ends;
  std::promise<std::pair<int, int>> prompt_end;
};

TEST_F(FrontendTest, TheObserverHearsOfEveryTokenAndEnd) {
  const auto recorder = std::make_shared<Recorder>();
  frontend_.observe(recorder);
  generate({.prompts = {Tokens{'a', 'b'}}, .n = 2, .max_tokens = 3});
  EXPECT_EQ(recorder->prompt_end.get_future().get(), std::pair(2, 3));
  EXPECT_EQ(std::pair(recorder->first_tokens, recorder->later_tokens), std::pair(2, 4));
  ASSERT_EQ(recorder->ends.size(), 2U);
  const auto& [record, end] = recorder->ends[0];
  EXPECT_EQ(end, ChoiceRecord::End::length);
  EXPECT_EQ(std::tuple(record.prompt_tokens, record.output_tokens, record.max_tokens), std::tuple(2, 3, 3));
  EXPECT_TRUE(std::ranges::is_sorted(
      std::array{record.arrival, record.queued, record.scheduled, record.first_token, record.last_token}));
}

// Holds every step of its model until `release`.
class HeldFrontendTest : public testing::Test {
 protected:
  ~HeldFrontendTest() override { release(); }

  void release() {
    held_ = false;
    held_.notify_all();
  }

  std::shared_ptr<Collector> start(GenerationRequest request = {.prompts = {Tokens{'a'}}, .max_tokens = 2}) {
    auto collector = std::make_shared<Collector>();
    last_ = frontend_.generate(std::move(request), collector);
    return collector;
  }

  std::atomic<bool> held_ = true;
  std::promise<void> running_;
  ScriptedExecutor executor_{model().capacity, {.on_wait = [this] {
                               if (!std::exchange(has_run_, true)) running_.set_value();
                               held_.wait(true);
                             }}};
  bool has_run_ = false;
  Frontend frontend_{*model().tokenizer, model().chat_template, executor_, {.engine = {.max_num_queued_reqs = 2}}};
  Frontend::GenerationId last_ = 0;
};

TEST_F(HeldFrontendTest, DrainingRefusesNewWorkAndFinishesTheOld) {
  const auto old = start();
  frontend_.drain();
  EXPECT_EQ(frontend_.open_generations(), 1);
  const auto late = start();
  late->done.get_future().wait();
  EXPECT_EQ(late->failure->kind, Failure::Kind::unavailable);
  release();
  old->done.get_future().wait();
  EXPECT_FALSE(old->failure);
  while (frontend_.open_generations() > 0) std::this_thread::yield();
}

TEST_F(HeldFrontendTest, AFullQueueIsUnavailableAndACancelIsAnAbort) {
  const auto recorder = std::make_shared<Recorder>();
  frontend_.observe(recorder);
  start();
  const Frontend::GenerationId first = last_;
  running_.get_future().wait();
  const auto refused = start({.prompts = {Tokens{'a'}}, .n = 2});
  refused->done.get_future().wait();
  EXPECT_EQ(refused->failure->kind, Failure::Kind::unavailable);
  frontend_.cancel(first);
  EXPECT_EQ(recorder->prompt_end.get_future().get(), std::pair(1, 0));
  ASSERT_EQ(recorder->ends.size(), 1U);
  EXPECT_EQ(recorder->ends[0].second, ChoiceRecord::End::abort);
}

TEST(Frontend, WorkThatWaitsForThePoolIsBounded) {
  ScriptedExecutor executor(model().capacity);
  std::promise<Outcome<Tokens>> first;
  std::promise<void> release;
  Frontend frontend(*model().tokenizer, model().chat_template, executor, {.max_pending_requests = 1});
  frontend.tokenize("hi", {}, [&](Outcome<Tokens> tokens) {
    first.set_value(std::move(tokens));
    release.get_future().wait();
  });
  EXPECT_EQ(std::get<Tokens>(first.get_future().get()), (Tokens{kBos, 'h', 'i'}));
  std::optional<Failure::Kind> refusal;
  frontend.detokenize({'a'}, [&](const Outcome<std::string>& text) { refusal = std::get<Failure>(text).kind; });
  EXPECT_EQ(refusal, Failure::Kind::unavailable);
  release.set_value();
}

TEST_F(FrontendTest, RefusesOnceClosed) {
  frontend_.close();
  EXPECT_EQ(generate({.prompts = {"a"}})->failure->kind, Failure::Kind::unavailable);
}

}  // namespace
}  // namespace quire
