#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <ctime>
#include <random>
#include <set>

#include "parsers/joined.h"

namespace quire {

void PrintTo(const Joined& joined, std::ostream* out) {
  *out << "reasoning <" << joined.reasoning << "> content <" << joined.content << ">";
  for (const auto& [name, arguments] : joined.calls) *out << " call " << name << " <" << arguments << ">";
}

namespace {

using Json = nlohmann::ordered_json;
using Kind = ParsedDelta::Kind;

const Json& tools() {
  static const Json list = Json::parse(R"([{"type": "function", "function": {"name": "f", "parameters": {
      "$defs": {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}},
      "properties": {
        "string": {"type": "string"}, "integer": {"type": "integer"}, "number": {"type": "number"},
        "boolean": {"type": "boolean"}, "object": {"type": "object"}, "array": {"type": "array"},
        "any_of": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "one_of": {"oneOf": [{"type": "integer"}]},
        "either": {"type": ["string", "integer", "null"]}, "ref": {"$ref": "#/$defs/count"},
        "loop": {"$ref": "#/$defs/loop"}, "enum": {"enum": [1, 2]}, "words": {"enum": ["1", "2"]}}}}},
      {"type": "function", "function": {"name": "g"}}])");
  return list;
}

ParserOptions with_tools(const std::string& parser, const std::string& reasoning = {}) {
  return {
      .tool_parser = parser, .reasoning_parser = reasoning, .tools = &tools(), .tool_choice = ToolChoice::automatic};
}

Joined parse(const OutputFormat& format, std::string_view output) {
  return parse_in_pieces(format, output, [&] { return output.size(); });
}

// Uncut, at every single cut, at every byte, and at seeded cuts.
void expect(const ParserOptions& options, std::string_view output, const Joined& wanted, std::string_view prompt = {}) {
  SCOPED_TRACE(options.tool_parser + ": " + std::string(output));
  const OutputFormat format(options, prompt);
  for (size_t cut = 0; cut <= output.size(); ++cut) {
    size_t length = cut;
    ASSERT_EQ(parse_in_pieces(format, output, [&] { return std::exchange(length, output.size()); }), wanted) << cut;
  }
  ASSERT_EQ(parse_in_pieces(format, output, [] { return size_t{1}; }), wanted);
  std::mt19937 random(1);
  for (int i = 0; i < 20; ++i) ASSERT_EQ(parse_in_pieces(format, output, [&] { return random() % 16; }), wanted);
}

void expect(const std::string& parser, std::string_view output, const Joined& wanted) {
  expect(with_tools(parser), output, wanted);
}

void expect_content(const std::string& parser, const std::string& output) {
  expect(parser, output, {.content = output});
}

std::string refusal(FunctionRef<void()> action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

// A call to f with the string "abcdef", then one to g.
constexpr std::pair<const char*, std::string_view> kTwoCalls[] = {
    {"hermes",
     "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"string\": \"abcdef\"}}\n</tool_call>\n"
     "<tool_call>{\"name\": \"g\", \"arguments\": {}}</tool_call>\n"},
    {"llama3_json", R"({"name": "f", "parameters": {"string": "abcdef"}}; {"name": "g", "arguments": {}})"},
    {"llama4_json", R"(<|python_tag|>{"type": "function", "name": "f", "parameters": {"string": "abcdef"}})"
                    R"({"name": "g", "parameters": {}}<|eom_id|>)"},
    {"mistral", R"([TOOL_CALLS] [{"name": "f", "arguments": {"string": "abcdef"}, "id": "x"}, {"name": "g"}])"},
    {"mistral", R"([TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"string": "abcdef"}[TOOL_CALLS]g{})"},
    {"granite", R"(<|tool_call|>[{"name": "f", "arguments": {"string": "abcdef"}}, {"name": "g", "arguments": {}}])"},
    {"pythonic", R"([f(string="abcdef"), g()])"},
    {"llama4_pythonic", "<|python_start|>[f(string='abcdef',),\n g( ),]<|python_end|>"},
    {"qwen3_coder",
     "<tool_call>\n<function=f>\n<parameter=string>\nabcdef\n</parameter>\n</function>\n</tool_call>\n"
     "<tool_call>\n<function=g>\n</function>\n</tool_call>"},
    {"qwen3_xml", "<function=f><parameter=string>abcdef\n</function><tool_call><function=g></tool_call>"},
};

TEST(Calls, P1_EveryFormatAtEveryCut) {
  for (const auto& [parser, output] : kTwoCalls) {
    expect(parser, output, {.calls = {{"f", R"({"string": "abcdef"})"}, {"g", "{}"}}});
  }
}

TEST(Calls, P1_ArgumentsKeepTheirEnding) {
  for (const std::string arguments : {"{}", R"({"a": 10})", R"({"a": -1.5e3})", R"({"a": true})", R"({"a": null})",
                                      R"({"a": {"b": {}}})", R"({"a": [[], "}</tool_call>\"é🙂"]})"}) {
    const std::string call = R"({"name": "f", "arguments": )" + arguments + "}";
    const Joined wanted{.calls = {{"f", arguments}}};
    expect("hermes", "<tool_call>" + call + "</tool_call>", wanted);
    expect("hermes", R"(<tool_call>{"arguments": )" + arguments + R"(, "name": "\u0066"})", wanted);
    expect("hermes", R"(<tool_call>{"name": "f", "arguments": )" + Json(arguments).dump() + "}", wanted);
    expect("llama3_json", call, wanted);
    expect("granite", "<tool_call> [" + call + "]", wanted);
    expect("mistral", "[TOOL_CALLS]f[ARGS]" + arguments, wanted);
    expect("pythonic", "[f(" + (arguments == "{}" ? "" : "a=" + arguments.substr(6, arguments.size() - 7)) + ")]",
           wanted);
  }
}

TEST(Calls, P1_AnOutputCutShortIsTheSameAtEveryCut) {
  for (const auto& [parser, output] : kTwoCalls) {
    const OutputFormat format(with_tools(parser), "");
    for (size_t end = 0; end < output.size(); ++end) {
      const std::string_view start = output.substr(0, end);
      const Joined whole = parse(format, start);
      EXPECT_EQ(parse_in_pieces(format, start, [] { return size_t{1}; }), whole);
      if (whole.calls.empty()) {
        EXPECT_EQ(whole.content, start);
      }
    }
  }
}

TEST(Calls, P2_NameAndIdComeOnceAndArgumentsAsTheyArrive) {
  for (const auto& [name, output] : kTwoCalls) {
    ParserOptions options = with_tools(name);
    options.tool_choice = ToolChoice::required;
    OutputParser parser{OutputFormat(options, "")};
    const size_t middle = output.find("def");
    const auto first = parser.feed(output.substr(0, middle));
    ASSERT_EQ(first.size(), 2U) << name;
    EXPECT_EQ(first[0].kind, Kind::call);
    EXPECT_EQ(first[0].text, "f");
    EXPECT_EQ(first[1].text, R"({"string": "abc)");

    std::multiset<std::string> ids{first[0].id};
    for (const char byte : output.substr(middle)) {
      for (const ParsedDelta& delta : parser.feed({&byte, 1})) {
        if (delta.kind == Kind::call) ids.insert(delta.id);
      }
    }
    EXPECT_TRUE(parser.finish().empty()) << name;
    ASSERT_EQ(ids.size(), 2U);
    EXPECT_NE(*ids.begin(), *ids.rbegin());
    EXPECT_EQ(first[0].id.size(), options.tool_parser == "mistral" ? 9U : 30U);
  }
}

TEST(Calls, P3_TypesFollowTheSchema) {
  constexpr std::string_view kCases[][3] = {
      {"string", "00501", R"("00501")"},
      {"string", "true", R"("true")"},
      {"string", "\n a\"<b>\\\n", R"("\n a\"<b>\\\n")"},
      {"string", "", R"("")"},
      {"integer", "007", "7"},
      {"integer", "123456789012345678901234567890", "123456789012345678901234567890"},
      {"integer", "2024-01-05", R"("2024-01-05")"},
      {"integer", "", R"("")"},
      {"number", " -.5e3", "-0.5e3"},
      {"number", "nan", R"("nan")"},
      {"boolean", "True", "true"},
      {"boolean", "maybe", R"("maybe")"},
      {"object", R"({"a": [1]})", R"({"a": [1]})"},
      {"object", R"({"a": )", R"("{\"a\": ")"},
      {"array", "['a', None]", R"(["a", null])"},
      {"any_of", "5", "5"},
      {"any_of", "None", "null"},
      {"one_of", "5", "5"},
      {"either", "501", "501"},
      {"either", "00501", R"("00501")"},
      {"either", "null", "null"},
      {"ref", "5", "5"},
      {"loop", "5", R"("5")"},
      {"enum", "2", "2"},
      {"words", "2", R"("2")"},
      {"words", " 2\n", R"("2")"},
      {"undeclared", "5", R"("5")"},
  };
  for (const auto& [key, value, json] : kCases) {
    expect("qwen3_coder",
           fmt::format("<tool_call>\n<function=f>\n<parameter={}>\n{}\n</parameter>\n</function>", key, value),
           {.calls = {{"f", fmt::format(R"({{"{}": {}}})", key, json)}}});
  }
}

TEST(Calls, TextAroundCallsIsContent) {
  const std::string call = R"(<tool_call>{"name": "g", "arguments": {}}</tool_call>)";
  expect("hermes", " a < b\n" + call + "\n", {.content = " a < b", .calls = {{"g", "{}"}}});
  expect("hermes", "One.\n" + call + "Two. ", {.content = "One.\nTwo. ", .calls = {{"g", "{}"}}});
  expect("hermes", "\n" + call + "\nDone", {.content = "Done", .calls = {{"g", "{}"}}});
  expect("hermes", "<tool_call>" + call, {.content = "<tool_call>", .calls = {{"g", "{}"}}});
}

TEST(Calls, WhatIsNoCallIsContent) {
  for (const char* output :
       {"", " \n", "a <tool_", "</tool_call>", "<tool_call>\nnot JSON</tool_call>",
        R"(<tool_call>{"name": "f"}</tool_call>)", R"(<tool_call>{"name": 1, "arguments": {}})",
        R"(<tool_call>{"name": "f", "arguments": [1]})", R"(<tool_call>{"arguments": {"a": 1}})"}) {
    expect_content("hermes", output);
  }
  for (const char* output : {R"({"name": "Ada", "age": 36})", R"(Say {"name": "f", "parameters": {}})", "a; b",
                             "<|python_tag|>search.call(query=1)"}) {
    expect_content("llama3_json", output);
  }
  for (const char* output : {"[1, 2]", "[]", "[see(figure 2)]", "[a link](b)", "Use [f(a=1)]", "[f('a=b')]"}) {
    expect_content("pythonic", output);
  }
  expect_content("mistral", "[TOOL_CALLS]I can't do that.");
  expect_content("granite", "<|tool_call|>[]");
  expect_content("qwen3_coder", "<tool_call>\n<function=f\n</tool_call>");
}

TEST(Calls, AnAnswerInJsonIsNotHeld) {
  OutputParser parser{OutputFormat(with_tools("llama3_json"), "")};
  EXPECT_EQ(parser.feed(R"({"city": "Par)").at(0).text, R"({"city": "Par)");
}

TEST(Calls, AnAnnouncedCallIsNotTakenBack) {
  const std::string start = R"(<tool_call>{"name": "f", "arguments": )";
  expect("hermes", start + R"({"a": oops}})", {.content = "oops}}", .calls = {{"f", R"({"a": )"}}});
  expect("hermes", start + R"({"a": "cut)", {.calls = {{"f", R"({"a": "cut)"}}});
  expect("hermes", start + "{\"a\": \"x\ny\"}\n</tool_call>", {.calls = {{"f", R"({"a": "x\ny"})"}}});
  expect("pythonic", "[f(a=''é)]", {.content = "'é)]", .calls = {{"f", R"({"a": ")"}}});
  expect("pythonic", "[f(a=1 2)]", {.content = "2)]", .calls = {{"f", R"({"a": 1)"}}});
  expect("qwen3_coder", "<function=f><parameter=integer>1</parameter>\n", {.calls = {{"f", R"({"integer": 1})"}}});
}

TEST(Calls, PythonLiterals) {
  expect("pythonic",
         R"([a.b-c(s='it\'s "\x41\101\u00e9\U0001F642\d\0', e='', t="""x"y""z""", n=(-1_0, +2., None,),)"
         R"( d={1: True, 'k': [false]})])",
         {.calls = {{"a.b-c", R"({"s": "it's \"AAé🙂\\d\u0000", "e": "", "t": "x\"y\"\"z", "n": [-10, 2.0, null],)"
                              R"( "d": {"1": true, "k": [false]}})"}}});
}

TEST(Calls, WithParallelCallsOffTheFirstIsKept) {
  for (const auto& [parser, output] : kTwoCalls) {
    ParserOptions options = with_tools(parser);
    options.parallel_tool_calls = false;
    expect(options, output, {.calls = {{"f", R"({"string": "abcdef"})"}}});
  }
}

TEST(Calls, NoneAreReadWithToolChoiceNone) {
  ParserOptions options = with_tools("hermes");
  options.tool_choice = ToolChoice::none;
  expect(options, kTwoCalls[0].second, {.content = std::string(kTwoCalls[0].second)});
  EXPECT_TRUE(OutputFormat(options, "").visible_tokens().empty());
}

TEST(Calls, BadBytesAreReplaced) {
  expect("mistral", "\xFF\xE2\x82[TOOL_CALLS]f{\"\xED\xA0\": 1}\xF0\x9F",
         {.content = "���", .calls = {{"f", R"({"��": 1})"}}});
}

TEST(Calls, NestingIsBounded) {
  const Joined joined = parse(OutputFormat(with_tools("mistral"), ""), "[TOOL_CALLS]f{\"a\":" + std::string(9999, '['));
  EXPECT_EQ(joined.calls.at(0).second, "{\"a\":" + std::string(127, '['));
}

TEST(Calls, TimeIsLinear) {
  constexpr std::string_view kCases[][3] = {
      {"hermes", "", " "},
      {"hermes", "", "<tool_call>{\"a\": \"<tool_cal"},
      {"hermes", R"(<tool_call>{"arguments": {"a": ")", "<tool_call>"},
      {"llama3_json", "", R"({"name": "f", "parameters": {}};)"},
      {"pythonic", "[f(a=", "1"},
      {"qwen3_coder", "<function=f><parameter=object>", "\n</parameter"},
      {"mistral", "[TOOL_CALLS]", "a"},
  };
  for (const auto& [parser, start, repeated] : kCases) {
    const OutputFormat format(with_tools(std::string(parser), "qwen3"), "");
    const auto time = [&, start = start, repeated = repeated](size_t bytes, int times) {
      std::string output(start);
      while (output.size() < bytes) output += repeated;
      const std::clock_t before = std::clock();
      for (int i = 0; i < times; ++i) parse_in_pieces(format, output, [] { return size_t{4}; });
      return std::clock() - before;
    };
    EXPECT_LT(time(1 << 17, 1), 5 * time(1 << 11, 64)) << parser << ": " << repeated;
  }
}

TEST(Reasoning, P4_TheStartingStateIsReadFromThePrompt) {
  using State = ReasoningState;
  const std::string turn = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
  const std::pair<std::string, State> cases[] = {
      {turn, State::optional},
      {turn + "<think>\n", State::open},
      {turn + "<think>\nSo x |> y, and", State::open},
      {turn + "<think>\n\n</think>\n\n", State::closed},
      {turn + "<think>a</think>The answer is", State::closed},
      {turn + "<think>a</think>b<|im_end|>\n" + turn, State::optional},
      {"<|im_start|>user\nWhat is <think>?<|im_end|>\n<|im_start|>assistant\n", State::optional},
      {"<｜User｜></think><｜Assistant｜><think>Well", State::open},
      {"[INST] What is <think>? [/INST]", State::optional},
      {"Assistant: <think></think>", State::closed},
  };
  for (const auto& [prompt, state] : cases) {
    EXPECT_EQ(OutputFormat({.reasoning_parser = "qwen3"}, prompt).reasoning_state(), state) << prompt;
    EXPECT_EQ(OutputFormat({.reasoning_parser = "deepseek_r1"}, prompt).reasoning_state(),
              state == State::closed ? State::closed : State::open);
    EXPECT_EQ(OutputFormat({}, prompt).reasoning_state(), State::closed);
  }
}

TEST(Reasoning, P4_EachTextLandsInItsField) {
  for (const char* name : {"qwen3", "deepseek_r1"}) {
    const ParserOptions options{.reasoning_parser = name};
    expect(options, "\n<think>a < b</think>\n\nc", {.reasoning = "a < b", .content = "\n\nc"});
    expect(options, "a</think>b", {.reasoning = "a", .content = "b"}, "<think>\n");
    expect(options, "<think>a</think>b", {.reasoning = "a", .content = "b"}, "<think>\n");
    expect(options, "cut short </thi", {.reasoning = "cut short </thi"}, "<think>\n");
    expect(options, "<think>cut short", {.reasoning = "cut short"});
    expect(options, "b <think>", {.content = "b <think>"}, "<think></think>");
  }
  expect(ParserOptions{.reasoning_parser = "qwen3"}, " <thing> <think>", {.content = " <thing> <think>"});
  expect(ParserOptions{.reasoning_parser = "qwen3"}, "<thi", {.content = "<thi"});
  expect(ParserOptions{.reasoning_parser = "deepseek_r1"}, "a</think>b", {.reasoning = "a", .content = "b"});
}

TEST(Calls, ATagCutShortAfterACallIsNotContent) {
  for (const char* tail : {"\n</tool_", "</tool_call>\n<tool_c"}) {
    expect("hermes", std::string(R"(<tool_call>{"name": "g", "arguments": {}})") + tail, {.calls = {{"g", "{}"}}});
  }
  expect_content("hermes", "a <tool_c");
}

TEST(Reasoning, SaysWhileItLasts) {
  OutputParser parser{OutputFormat({.reasoning_parser = "qwen3"}, "")};
  EXPECT_FALSE(parser.in_reasoning());
  parser.feed("<think>");
  EXPECT_TRUE(parser.in_reasoning());
  parser.feed("a</think>");
  EXPECT_FALSE(parser.in_reasoning());
}

TEST(Reasoning, CallsFollowIt) {
  const std::string call = R"(<tool_call>{"name": "g", "arguments": {}}</tool_call>)";
  expect(with_tools("llama3_json", "deepseek_r1"), "a</think>\n\n{\"name\": \"g\", \"parameters\": {}}",
         {.reasoning = "a", .calls = {{"g", "{}"}}});
  expect(with_tools("hermes", "deepseek_r1"), call + "</think>b", {.reasoning = call, .content = "b"});

  ParserOptions options = with_tools("hermes", "qwen3");
  expect(options, "<think>a" + call, {.reasoning = "a", .calls = {{"g", "{}"}}});
  options.tool_choice = ToolChoice::required;
  expect(options, "<think>" + call + "</think>\n\n" + call, {.reasoning = call, .calls = {{"g", "{}"}}});
}

TEST(Options, NamesTheTokensToKeep) {
  const OutputFormat format(with_tools("mistral", "qwen3"), "");
  for (const char* token : {"[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"}) {
    EXPECT_EQ(std::ranges::count(format.visible_tokens(), token), 1) << token;
  }
  EXPECT_FALSE(format.constraint());
}

TEST(Options, RefusalsNameTheCause) {
  const auto expect_refusal = [](FunctionRef<void()> action, std::string_view part) {
    EXPECT_NE(refusal(action).find(part), std::string::npos) << refusal(action);
  };
  expect_refusal([] { check_tool_parser("xlam"); }, "xlam is not supported; the parsers are granite, granite4");
  expect_refusal([] { check_reasoning_parser("x"); }, "qwen3");
  expect_refusal([] { OutputFormat(with_tools(""), ""); }, "--tool-call-parser");
  expect_refusal([] { OutputFormat({.tool_choice = ToolChoice::required}, ""); }, "needs tools");

  ParserOptions options = with_tools("hermes");
  options.tool_choice = ToolChoice::named;
  options.tool_name = "h";
  expect_refusal([&] { OutputFormat(options, ""); }, "names h");
  for (const auto& [list, part] : {std::pair{R"({"a": 1})", "a list"},
                                   {"[1]", "tools[0].function.name"},
                                   {R"([{"type": "web"}])", "tools[0].type"},
                                   {R"([{"function": {"name": "h", "parameters": []}}])", "parameters"},
                                   {R"([{"function": {"name": "h", "strict": 1}}])", "strict"}}) {
    const Json bad = Json::parse(list);
    options.tools = &bad;
    expect_refusal([&] { OutputFormat(options, ""); }, part);
  }
}

}  // namespace
}  // namespace quire
