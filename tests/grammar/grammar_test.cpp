#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>

#include "base/error.h"
#include "grammar/budget.h"
#include "grammar/compiler.h"
#include "grammar/mask_filler.h"
#include "grammar/matcher.h"
#include "text/tokenizer.h"

namespace quire {
namespace {

using Kind = GrammarSpec::Kind;

// Each byte is the token of its own value. These follow, and then the model's padding.
enum : int32_t { kEnd = 256, kCall, kThink, kThought, kCloseA, kCloseB, kEndB, kTwins, kVocabSize = 300 };

const Tokenizer& tokenizer() {
  static const Tokenizer instance = [] {
    std::string vocab, added;
    for (int byte = 0; byte < 256; ++byte) {
      const int shifted = byte <= 32 ? 256 + byte : byte == 173 ? 323 : byte >= 127 && byte <= 160 ? 162 + byte : byte;
      vocab += fmt::format(R"({}"\u{:04x}": {})", byte == 0 ? "" : ",", shifted, byte);
    }
    int id = kEnd;
    for (const char* name : {"</s>", "<call>", "<think>", "</think>"}) {
      added += fmt::format(R"({}{{"id": {}, "content": "{}", "special": true, "normalized": false}})",
                           id == kEnd ? "" : ",", id, name);
      ++id;
    }
    for (const char* name : {">a", ">b", "!</think>b", R"([\"\",\"\"])"}) {
      added += fmt::format(R"(,{{"id": {}, "content": "{}", "special": false, "normalized": false}})", id++, name);
    }
    std::string folder = std::filesystem::temp_directory_path() / "quire-grammar-XXXXXX";
    QUIRE_CHECK(mkdtemp(folder.data()) != nullptr);
    std::ofstream(folder + "/tokenizer.json")
        << R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}, "decoder": {"type": "ByteLevel"},)"
        << R"("added_tokens": [)" << added << R"(], "model": {"type": "BPE", "merges": [], "vocab": {)" << vocab
        << "}}}";
    Tokenizer made(folder);
    std::filesystem::remove_all(folder);
    return made;
  }();
  return instance;
}

std::shared_ptr<const Grammar> compile(const GrammarSpec& spec) {
  static const GrammarCompiler compiler(tokenizer(), kVocabSize, {kEnd});
  return compiler.compile(spec);
}

GrammarSpec schema(std::string text) { return {Kind::json_schema, std::move(text)}; }

std::vector<int32_t> allowed(GrammarMatcher& matcher) {
  std::vector<uint32_t> bits(mask_words(kVocabSize) + 1, ~0U);
  EXPECT_TRUE(matcher.fill(bits));
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < std::ssize(bits) * 32; ++token) {
    if ((bits[token / 32] >> (token % 32) & 1) != 0) tokens.push_back(token);
  }
  return tokens;
}

// Also checks that each mask agrees with `accept`.
bool matches(const GrammarSpec& spec, const std::string& text) {
  GrammarMatcher matcher(compile(spec));
  for (const int32_t token : tokenizer().encode(text + "</s>", false)) {
    const bool in_mask = std::ranges::binary_search(allowed(matcher), token);
    EXPECT_EQ(matcher.accept(token), in_mask) << text;
    if (!in_mask) return false;
  }
  return matcher.finished();
}

void expect_language(const GrammarSpec& spec, const std::vector<std::string>& in, const std::vector<std::string>& out) {
  for (const std::string& text : in) EXPECT_TRUE(matches(spec, text)) << spec.text << " refused " << text;
  for (const std::string& text : out) EXPECT_FALSE(matches(spec, text)) << spec.text << " allowed " << text;
}

void expect_refusal(const GrammarSpec& spec, std::string_view reason) {
  try {
    compile(spec);
    ADD_FAILURE() << "compiled: " << spec.text.substr(0, 200);
  } catch (const RequestError& error) {
    EXPECT_NE(std::string_view(error.what()).find(reason), std::string_view::npos) << error.what();
  }
}

std::string repeated(std::string_view text, int count) {
  std::string out;
  while (count-- > 0) out += text;
  return out;
}

// `count` lines of `form`, in which {0} is the line's number and {1} the next.
std::string chain(std::string_view form, int count) {
  std::string out;
  for (int i = 0; i < count; ++i) out += fmt::format(fmt::runtime(form), i, i + 1);
  return out;
}

TEST(Grammar, J1RefusesWithTheReason) {
  expect_refusal(schema(R"({"type": "text"})"), "unknown type \"text\"");
  expect_refusal(schema(R"({"properties": {"name": "string"}})"), "#/properties/name");
  expect_refusal(schema(R"({"type": "string", "pattern": "(a"})"), "unclosed '('");
  expect_refusal(schema(R"({"$ref": "#"})"), "leads back to itself");
  expect_refusal(schema(R"({"not": {"$ref": "#"}})"), "leads back to itself");
  expect_refusal(schema(R"({"$ref": "other.json"})"), "JSON pointer");
  expect_refusal(schema(R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})"), "no value satisfies");
  expect_refusal(schema(R"({"items": {"type": "object"}, "uniqueItems": true})"), "uniqueItems");
  expect_refusal(schema(R"({"type": "string", "not": {"pattern": "a"}})"), "'pattern' cannot be enforced");
  expect_refusal(schema("{"), "not valid JSON");
  expect_refusal({Kind::regex, "a(?=b)"}, "lookahead");
  expect_refusal({Kind::regex, "(?=a)a|b"}, "one alternative");
  expect_refusal({Kind::regex, "(?=a)b"}, "no text");
  expect_refusal({Kind::regex, "(?=.*a.{20}$).*"}, "4096 states");
  expect_refusal(schema(R"({"items": {"type": "string", "maxLength": 1}, "uniqueItems": true})"), "uniqueItems");
  expect_refusal({Kind::regex, "a^b"}, "only at the ends");
  expect_refusal({Kind::choice}, "nothing to choose");
  expect_refusal({Kind::grammar, "root ::= missing"}, "missing");
  expect_refusal({Kind::grammar, "root ::= \"a\" root"}, "never end");
  expect_refusal({Kind::grammar, "start: /(?=a)b/"}, "refused");
  expect_refusal({Kind::structural_tag, R"({"format": {"type": "poem"}})"}, "poem");
  expect_refusal({Kind::structural_tag, R"({"structures": [{}], "triggers": []})"}, "'begin'");
  expect_refusal({.whitespace_pattern = "x*"}, "whitespace_pattern");
}

TEST(Grammar, J1HugeAndDeepInputIsRefused) {
  expect_refusal(schema(repeated(" ", 1 << 20) + "{}"), "larger than");
  expect_refusal(schema(repeated(R"({"items":)", 50'000)), "nested");
  expect_refusal(schema(R"({"minItems": 1e18})"), "minItems");
  expect_refusal(schema(R"({"$ref": "#/d/0", "d": [)" + chain(R"({{"$ref": "#/d/{1}"}},)", 20'000) + "{}]}"), "nested");
  expect_refusal(schema(R"({"allOf": [)" + repeated(R"({"anyOf": [{}, {}]},)", 60) + "{}]}"), "combine");
  expect_refusal(schema(R"({"type": "integer", "multipleOf": 999999937})"), "too complex");
  expect_refusal({Kind::regex, repeated("(", 100'000)}, "nested");
  const std::string groups = repeated("(", 100'000) + "a" + repeated(")", 100'000);
  expect_refusal({Kind::grammar, "root ::= Regex(\"" + groups + "\")"}, "groups");
  expect_refusal({Kind::grammar, "start: A0\n" + chain("A{0}: A{1}\n", 20'000) + "A20000: \"a\""}, "too complex");
  expect_refusal({Kind::grammar, "start: /" + groups + "/i"}, "groups");
  expect_refusal({Kind::grammar, "start: /" + repeated("(\n", 250'000) + repeated(")", 250'000) + "/i"}, "groups");
  expect_refusal({Kind::grammar, "root ::= Regex(\"a" + repeated("{1}", 100'000) + "\")"}, "repeats");
  expect_refusal({Kind::regex, "a{99999999999999999999}"}, "out of range");
  expect_refusal({Kind::grammar, "root ::= " + repeated("(", 100'000)}, "refused");
  expect_refusal({Kind::grammar, "start: " + repeated("(", 100'000)}, "refused");
  expect_refusal({Kind::grammar, "start: /" + repeated("(", 100'000) + "a" + repeated(")", 100'000) + "/"}, "refused");
}

TEST(Grammar, HugeCountsCostLittle) {
  expect_language(schema(R"({"type": "array", "minItems": 2000000000})"), {}, {"[1,2]"});
  expect_language(schema(R"({"type": "array", "maxItems": 2000000000})"), {"[1,2]"}, {});
  expect_language(schema(R"({"type": "string", "maxLength": 2000000000})"), {R"("a\nb")"}, {});
  expect_language(schema(R"({"type": "string", "minLength": 2000000000})"), {}, {R"("ab")"});
  expect_language({Kind::regex, "((a{1,99999}){99999}){99999}"}, {}, {"aa"});
  expect_language({Kind::grammar, "root ::= r0\n" + chain("r{0} ::= \"a\" r{1} | \"\"\n", 2000) + "r2000 ::= \"b\""},
                  {"aaa"}, {"b"});
}

TEST(Budget, StopsWorkThatTakesTooLongOrTooMuch) {
  std::vector<std::string> kept;
  const auto allocate = [&](int count, size_t keep) {
    for (int i = 0; i != count; ++i) {
      kept.resize(std::min(kept.size(), keep));
      kept.emplace_back(1000, 'x');
    }
  };
  grammar::Budget budget{.seconds = 100, .bytes = 1 << 20};
  EXPECT_TRUE(grammar::run_within(budget, [&] { allocate(10'000, 1); }));
  EXPECT_NEAR(static_cast<double>(budget.bytes), 1 << 20, 4000);
  EXPECT_FALSE(grammar::run_within(budget, [&] { allocate(10'000, 10'000); }));
  budget = {.seconds = 0.01, .bytes = 1 << 20};
  EXPECT_FALSE(grammar::run_within(budget, [&] { allocate(1 << 30, 1); }));
}

TEST(Grammar, J2StringsAreUtf8) {
  for (const std::string_view bytes : {"\xC0", "\x80", "\xF5", "\xE0\x80", "\xED\xA0", "\xF4\x90", "\xC3\""}) {
    for (const char* text : {R"({"type": "string"})", R"({"type": "string", "maxLength": 9})"}) {
      GrammarMatcher matcher(compile(schema(text)));
      ASSERT_TRUE(matcher.accept('"'));
      for (const uint8_t byte : bytes.substr(0, bytes.size() - 1)) ASSERT_TRUE(matcher.accept(byte));
      EXPECT_FALSE(std::ranges::binary_search(allowed(matcher), static_cast<uint8_t>(bytes.back()))) << bytes;
    }
  }
}

TEST(Grammar, J2WhitespaceAndNumbersEnd) {
  expect_language({Kind::json_object}, {"{}", R"({"a":[1, 2.5e-3]})", "{\n    \"a\": null\n}"},
                  {"[]", "{" + repeated(" ", 40) + "\"a\":1}", "{\n" + repeated("\t", 40) + "\"a\":1}", "{} "});
  expect_language(schema("{}"), {"9223372036854775807", "-0.5"}, {repeated("1", 20), "0." + repeated("1", 20), "01"});
  expect_language({.disable_any_whitespace = true}, {R"({"a":1})"}, {R"({"a": 1})"});
  expect_language({.whitespace_pattern = " *"}, {R"({  "a":  1})"},
                  {"{\n\"a\":1}", "{" + repeated(" ", 65) + "\"a\":1}"});
}

TEST(Grammar, J2StringsHoldEscapesAndNoRawControls) {
  expect_language(schema(R"({"type": "string", "minLength": 2, "maxLength": 3})"),
                  {R"("a\tb")", R"("\"\\")", R"("é日\u00e9")", R"("\ud83d\ude00ab")"},
                  {"\"a\tb\"", R"("\n")", R"("ab\nc")", R"("\ud83dab")"});
  expect_language(schema(R"({"type": "string", "maxLength": 4000})"),
                  {'"' + repeated("a", 4000) + '"', '"' + repeated("line\\n", 20) + '"'},
                  {'"' + repeated("a", 4001) + '"', '"' + repeated("a", 4000) + "\\n\""});
  expect_language(schema(R"({"type": "string", "pattern": "^é.\\s$"})"), {R"("é\"\t")"}, {"\"éa\t\"", R"("é" ")"});
}

TEST(Grammar, SchemasAllowWhatTheyShould) {
  expect_language(schema(R"({"type": "number", "minimum": -0.1, "exclusiveMaximum": 20, "multipleOf": 0.05})"),
                  {"-0.1", "-0.10", "0", "19.95", "7"}, {"-0.15", "20", "0.07", "1.", "07"});
  expect_language(schema(R"({"type": "string", "pattern": "^id-", "maxLength": 5})"), {R"("id-")", R"("id-xy")"},
                  {R"("id-xyz")", R"("xid-")"});
  expect_language(schema(R"({"type": "string", "format": "date"})"), {R"("2024-02-29")"}, {R"("2023-02-29")"});
  expect_language(schema(R"({"properties": {"a": {"type": "null"}, "b": {}}, "additionalProperties": true})"),
                  {"{}", R"({"b":1})", R"({"a":null,"ab":1,"c":2})"}, {R"({"a":1})", R"({"b":1,"a":1})"});
  expect_language(schema(R"({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]})"), {"1", "3"}, {"2"});

  // A branch that cannot be finished is never begun.
  GrammarMatcher matcher(compile(schema(R"({"anyOf": [{"type": "null"}, {"items": false, "minItems": 1}]})")));
  EXPECT_EQ(allowed(matcher), std::vector<int32_t>{'n'});
}

TEST(Grammar, LookaheadsAndSeveralPatternsAllHold) {
  expect_language(schema(R"({"type": "string", "pattern": "^(?=.*\\d)(?!.*aa)[a-z\\d]{3,}$", "maxLength": 4})"),
                  {R"("ab1")", R"("1aba")"}, {R"("abc")", R"("1aa")", R"("a1")", R"("abcd1")"});
  expect_language(schema(R"({"type": "string", "allOf": [{"pattern": "[A-Z]"}, {"pattern": "^x|\\d$"}]})"),
                  {R"("é\"A1")", R"("xAy")"}, {R"("A")", R"("x1")", R"("Ax")", R"("A1y")"});
  expect_language({Kind::regex, R"((?!(no|never)$)(?!\s).+)"}, {"n", "not", "never "},
                  {"no", "never", " a", "\u00a0a", ""});
}

TEST(Grammar, UniqueStringsDiffer) {
  const std::string unique = R"({"type": "array", "items": {"type": "string"}, "uniqueItems": true})";
  expect_language(
      schema(unique), {R"(["b", "a", "ab", "", "[\"a"])", R"(["\n","n","\\n"])"},
      {R"(["a", "b", "a"])", R"(["",""])", R"(["é","\u00E9"])", R"(["/","\/"])", R"(["😀","\ud83d\ude00"])"});
  expect_language(schema(R"({"properties": {"free": {}, "sets": {"items": {"$ref": "#/$defs/set"}}},
                             "additionalProperties": {"$ref": "#"}, "$defs": {"set": )" +
                         unique + "}}"),
                  {R"({"free":["a","a"],"sets":[["a"],["a"]]})"},
                  {R"({"sets":[[],["a","a"]]})", R"({"more":{"sets":[["a","a"]]}})"});
  expect_refusal({Kind::structural_tag, R"({"format": {"type": "json_schema", "json_schema": )" + unique + "}}"},
                 "uniqueItems");
}

TEST(Grammar, NoSchemaLosesAKeywordToXgrammarsConverter) {
  expect_language({Kind::grammar, R"(// %json {
start: "%json \"" /\/"/ %json {"$ref": "#/d", "not": {"const": 2}, "title": "}", "d": {"enum": [1, 2]}} "!")"},
                  {R"(%json "/"1!)"}, {R"(%json "/"2!)"});
  const auto xml = [](const std::string& property) {
    return GrammarSpec{Kind::structural_tag, R"({"format": {"type": "json_schema", "style": "qwen_xml", "json_schema":
                                                 {"type": "object", "properties": {"n": )" +
                                                 property + "}}}}"};
  };
  expect_language(xml(R"({"type": "integer", "enum": [1]})"), {"<parameter=n>1</parameter>"},
                  {"<parameter=n>2</parameter>"});
  const auto bounds = [&](const char* property, const std::string& good, const std::string& bad) {
    expect_language(xml(property), {"<parameter=n>" + good + "</parameter>"}, {"<parameter=n>" + bad + "</parameter>"});
  };
  bounds(R"({"type": "string", "maxLength": 2})", "ab", "abc");
  bounds(R"({"type": "string", "minLength": 2})", "ab", "a");
  bounds(R"({"type": "string", "pattern": "^a+$"})", "aa", "ab");
  bounds(R"({"type": "string", "format": "date"})", "2024-01-01", "soon");
  bounds(R"({"type": "number", "exclusiveMinimum": 1})", "1.5", "1");
  bounds(R"({"type": ["integer", "null"], "maximum": 3})", "3", "4");
  bounds(R"({"type": "array", "items": {"type": "null"}, "maxItems": 1})", "[null]", "[null,null]");
  bounds(R"({"additionalProperties": true, "maxProperties": 1})", R"({"a":1})", R"({"a":1,"b":1})");
  bounds(R"({"type": "object", "propertyNames": {"maxLength": 1, "type": "string"}})", R"({"a":1})", R"({"ab":1})");
  bounds(R"({"properties": {"a": {"type": "null"}}, "additionalProperties": true})", R"({"b":1})", R"({"a":1})");
  expect_refusal(xml(R"({"type": "integer", "not": {"const": 1}})"), "'not'");
  expect_refusal(xml(R"({"items": {"enum": [1, 2]}, "uniqueItems": true})"), "'uniqueItems'");
  expect_refusal(xml(R"({"minimum": 1})"), "'minimum' without 'type'");
  expect_refusal(xml(R"({"type": "integer", "enum": [1, "a"]})"), "'type' beside 'enum'");
  expect_refusal(xml(R"({"anyOf": [{"type": "integer"}], "minimum": 1})"), "'minimum' beside 'anyOf'");
  expect_refusal(xml(R"({"type": "object", "required": ["a"]})"), "not declared");
  expect_refusal(xml(R"({"type": "string", "pattern": "^(?!a).$"})"), "lookahead");
}

TEST(Grammar, OtherKinds) {
  expect_language({Kind::regex, R"(^\d{2,3}(-[^\W_])?$|x\.)"}, {"12", "123-a", "x."}, {"1", "12-_", "xy"});
  expect_language({.kind = Kind::choice, .choices = {"a\"\\\n", "", "é"}}, {"a\"\\\n", "", "é"}, {"a"});
  expect_language({Kind::grammar, "root ::= \"(\" root \")\" | \"x\""}, {"((x))"}, {"(x"});
  expect_language({Kind::grammar, "// no ::= here\nstart: WORD (\",\" WORD)*\nWORD: /[a-z]+/"}, {"a,bc"}, {"a,"});
}

TEST(Grammar, SpecialTokensAreTextOnlyWhereNamed) {
  expect_language(schema(R"({"type": "string", "description": "<call>"})"), {R"("<cal>")"}, {R"("<call>")"});
  const std::string arguments = R"({"properties": {"n": {"type": "integer", "minimum": 0, "multipleOf": 3}}})";
  const std::string old_form = R"({"triggers": ["<call>"], "structures": [{"begin": "<call>", "end": ";", "schema": )";
  const std::string new_form = R"({"type": "structural_tag", "format": {"type": "triggered_tags",
    "triggers": ["<call>"], "tags": [{"begin": "<call>", "end": ";", "content": {"type": "json_schema", "json_schema": )";
  for (const std::string& text : {old_form + arguments + "}]}", new_form + arguments + "}}]}}"}) {
    expect_language({Kind::structural_tag, text}, {"hi", R"(so <call>{"n": 6}; bye)"},
                    {R"(<call>{"n": 7};)", "<think>"});
  }
  expect_language({Kind::structural_tag, R"({"format": {"type": "token", "token": 257}})"}, {"<call>"}, {"<think>"});
  expect_language({Kind::structural_tag, R"({"format": {"type": "json_schema", "style": "qwen_xml", "json_schema":
                     {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}}})"},
                  {"<parameter=n>1</parameter>"}, {"<parameter=n>x</parameter>"});
}

TEST(GrammarMatcher, StopTokensComeOnlyWhenComplete) {
  GrammarMatcher matcher(compile({Kind::regex, "[ab]bc?"}), {.stop_tokens = {'b', kCall}});
  EXPECT_EQ(allowed(matcher), std::vector<int32_t>{'a'});
  EXPECT_FALSE(matcher.accept(kEnd) || matcher.accept('b') || matcher.accept(kVocabSize));
  ASSERT_TRUE(matcher.accept('a'));
  EXPECT_EQ(allowed(matcher), std::vector<int32_t>{'b'});
  ASSERT_TRUE(matcher.accept('b'));
  EXPECT_EQ(allowed(matcher), (std::vector<int32_t>{'b', 'c', kEnd, kCall}));
  EXPECT_FALSE(matcher.finished());
  ASSERT_TRUE(matcher.accept(kCall));
  EXPECT_TRUE(matcher.finished());
  EXPECT_EQ(allowed(matcher), (std::vector<int32_t>{'b', kEnd, kCall}));
}

TEST(GrammarMatcher, StartsAfterReasoning) {
  GrammarMatcher matcher(compile({Kind::regex, "a"}), {.start_after = "xxy"});
  std::vector<uint32_t> bits(mask_words(kVocabSize));
  for (const char token : std::string_view("xyxxxy")) {
    EXPECT_FALSE(matcher.fill(bits));
    ASSERT_TRUE(matcher.accept(token));
  }
  EXPECT_EQ(allowed(matcher), std::vector<int32_t>{'a'});
}

// The mask after these bytes, each a token, and then these tokens.
std::vector<int32_t> allowed_after(const MatcherOptions& options, std::string_view bytes,
                                   const std::vector<int32_t>& tokens = {}) {
  GrammarMatcher matcher(compile({Kind::regex, "<t|ac"}), options);
  for (const char byte : bytes) EXPECT_TRUE(matcher.accept(byte));
  for (const int32_t token : tokens) EXPECT_TRUE(matcher.accept(token));
  std::vector<int32_t> mask = allowed(matcher);
  for (int32_t token = 0; token < kVocabSize; ++token) {
    EXPECT_TRUE(std::ranges::binary_search(mask, token) || !matcher.accept(token)) << token;
  }
  return mask;
}

TEST(GrammarMatcher, ReasoningEndsInAnyTokens) {
  const MatcherOptions options{.start_after = "</think>"};
  const std::vector<int32_t> start{'<', 'a'};
  EXPECT_EQ(allowed_after(options, "so", {kThought}), start);
  EXPECT_EQ(allowed_after(options, "<</think>"), start);
  EXPECT_EQ(allowed_after(options, "</think", {kCall, '>'}), start);
  EXPECT_EQ(allowed_after(options, "</think", {kCloseA}), std::vector<int32_t>{'c'});

  // Only a token that runs past the marker, and against the grammar, is ruled out.
  const std::vector<int32_t> inside = allowed_after(options, "</think");
  EXPECT_EQ(inside.size(), kVocabSize - 2U);
  EXPECT_FALSE(std::ranges::binary_search(inside, kCloseB) || std::ranges::binary_search(inside, kEndB));
  EXPECT_EQ(allowed_after({.start_after = "</think>", .skip_special_tokens = false}, "</think", {kCall, '>'}).size(),
            kVocabSize - 1U);
}

TEST(GrammarMatcher, ReasoningMayBeOptional) {
  const MatcherOptions whole{.start_after = "</think>", .optional_opener = "<think>"};
  EXPECT_EQ(allowed_after(whole, ""), (std::vector<int32_t>{'<', 'a', kThink}));
  EXPECT_EQ(allowed_after(whole, "a"), std::vector<int32_t>{'c'});
  EXPECT_EQ(allowed_after(whole, "<t"), (std::vector<int32_t>{'h', kEnd}));
  EXPECT_EQ(allowed_after(whole, "", {kThink, 'z', kThought}), (std::vector<int32_t>{'<', 'a'}));
  EXPECT_EQ(allowed_after(whole, "<think>z</think><t"), std::vector<int32_t>{kEnd});

  const MatcherOptions spelled{.start_after = "[/t>", .optional_opener = "[t>"};
  EXPECT_EQ(allowed_after(spelled, ""), (std::vector<int32_t>{'<', '[', 'a'}));
  EXPECT_EQ(allowed_after(spelled, "[t"), (std::vector<int32_t>{'>', kCloseA, kCloseB}));
  EXPECT_EQ(allowed_after(spelled, "[t", {kCloseB, '[', '/', 't', kCloseA}), std::vector<int32_t>{'c'});
}

// Each further byte of this ambiguous grammar costs more than the last.
TEST(GrammarMatcher, ASlowGrammarIsGivenUpOnceForAllChoices) {
  const auto slow = compile({Kind::grammar, R"(root ::= root root root | root root | "a")"});
  const MatcherOptions options{.allowance = std::make_shared<MaskAllowance>(100)};
  std::vector<uint32_t> bits(mask_words(kVocabSize));
  const auto seconds_to_fail = [&](int tokens) {
    GrammarMatcher matcher(slow, options);
    const double start = grammar::thread_seconds();
    const auto run = [&] {
      for (int i = 0; i < tokens; ++i) ASSERT_TRUE(matcher.fill(bits) && matcher.accept('a'));
    };
    EXPECT_THROW(run(), Error);
    return grammar::thread_seconds() - start;
  };
  seconds_to_fail(100'000);
  EXPECT_LT(seconds_to_fail(1), 0.05);
}

TEST(GrammarCompiler, SharesWorkAndBoundsItsCache) {
  constexpr size_t kLimit = 100'000;
  const GrammarCompiler compiler(tokenizer(), kVocabSize, {kEnd}, kLimit);
  const GrammarSpec spec{Kind::regex, "first"};
  std::vector<std::future<std::shared_ptr<const Grammar>>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, [&] { return compiler.compile(spec); });
  const auto first = compiler.compile(spec);
  for (auto& result : results) EXPECT_EQ(result.get(), first);

  for (int i = 0; i < 200; ++i) {
    compiler.compile({Kind::regex, fmt::format("[a-z]+{}", i)});
    EXPECT_LE(compiler.cached_bytes(), kLimit);
  }
  EXPECT_GT(compiler.cached_bytes(), kLimit / 2);
  EXPECT_NE(compiler.compile(spec), first);
}

TEST(MaskFiller, FillsEachJobAndKeepsFailuresApart) {
  const GrammarCompiler narrow(tokenizer(), 'b', {});  // a model with no token for "z"
  GrammarMatcher stuck(narrow.compile({Kind::regex, "az"}));
  ASSERT_TRUE(stuck.accept('a'));
  GrammarMatcher free(compile({Kind::regex, "a"}), {.start_after = "done"});
  GrammarMatcher bound(compile({Kind::regex, "!"}));
  std::vector<std::vector<uint32_t>> rows(3, std::vector<uint32_t>(mask_words(kVocabSize)));
  std::vector<MaskJob> jobs{{&stuck, rows[0]}, {&free, rows[1]}, {&bound, rows[2]}};
  MaskFiller(3).fill(jobs);
  EXPECT_NE(jobs[0].error, "");
  EXPECT_TRUE(!jobs[1].needed && jobs[1].error.empty() && rows[1][0] == ~0U);
  EXPECT_TRUE(jobs[2].needed && rows[2][0] == 0 && rows[2][1] == 2);
}

}  // namespace
}  // namespace quire
