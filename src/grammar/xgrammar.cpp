#include "grammar/xgrammar.h"

#include <cpp/compiled_grammar_impl.h>
#include <cpp/grammar_impl.h>
#include <cpp/json_schema_converter.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <ctime>
#include <set>
#include <unordered_set>

#include "grammar/rules.h"
#include "text/tokenizer.h"

namespace {

// While a grammar is being compiled, xgrammar warns only when it leaves a constraint out. This keeps the first warning.
thread_local std::string first_warning;

}  // namespace

namespace xgrammar {

void LogFatalImpl(const std::string&, int, const std::string& message) {
  constexpr std::string_view kAfterCondition = ") is false: ";
  const size_t found = message.find(kAfterCondition);
  const size_t start = found == std::string::npos ? 0 : found + kAfterCondition.size();
  throw quire::Error(start < message.size() ? message.substr(start) : message);
}

void LogMessageImpl(const std::string&, int, int level, const std::string& message) {
  const bool harmless = message.find("is not recognized") != std::string::npos;  // an escaped punctuation mark
  if (level == XGRAMMAR_LOG_LEVEL_WARNING && first_warning.empty() && !harmless) first_warning = message;
}

}  // namespace xgrammar

namespace quire {
namespace {

using grammar::refuse;
using Expression = xgrammar::Grammar::Impl::GrammarExprType;

constexpr int64_t kMaxElements = 500'000;
constexpr int64_t kUnrolledRepeats = 256;  // the most copies that xgrammar makes of what is repeated
constexpr double kPrepareSeconds = 1;

xgrammar::Grammar parse(const grammar::Source& source, const xgrammar::TokenizerInfo& index) {
  if (source.syntax == grammar::Source::Syntax::ebnf) return xgrammar::Grammar::FromEBNF(source.text);
  if (source.syntax == grammar::Source::Syntax::lark) return xgrammar::Grammar::FromLark(source.text, index);
  auto result = xgrammar::Grammar::FromStructuralTag(source.text, index);
  if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&result)) {
    refuse("{}", std::visit([](const std::exception& reason) { return reason.what(); }, *error));
  }
  return std::get<xgrammar::Grammar>(std::move(result));
}

// Refuses a grammar that is too large, or that has a rule which can be entered but never left.
void check(const xgrammar::Grammar::Impl& rules) {
  std::vector<grammar::Needs> needs;
  int64_t elements = rules.NumGrammarExprs();
  for (int rule = 0; rule < rules.NumRules(); ++rule) {
    const auto body = rules.GetGrammarExpr(rules.GetRule(rule).body_expr_id);
    if (body.type != Expression::kChoices) {
      needs.push_back({.rule = rule});
      continue;
    }
    for (const int32_t alternative : body) {
      needs.push_back({.rule = rule});
      for (const int32_t id : rules.GetGrammarExpr(alternative)) {
        const auto element = rules.GetGrammarExpr(id);
        const bool repeat = element.type == Expression::kRepeat;
        if (element.type == Expression::kRuleRef || (repeat && element[1] > 0))
          needs.back().rules.push_back(element[0]);
        if (repeat) elements += std::min<int64_t>(std::max(element[1], element[2]), kUnrolledRepeats) / 8;
      }
    }
  }
  if (elements > kMaxElements) refuse("it is too complex: its grammar has more than {} elements", kMaxElements);
  const std::vector<bool> productive = grammar::productive_rules(rules.NumRules(), needs);
  for (int rule = 0; rule < rules.NumRules(); ++rule) {
    if (!productive[rule]) refuse("the rule '{:.100}' can never end", rules.GetRule(rule).name);
  }
}

std::set<int32_t> tokens_named_by_id(const xgrammar::Grammar::Impl& rules) {
  std::set<int32_t> tokens;
  for (int32_t id = 0; id < rules.NumGrammarExprs(); ++id) {
    const auto element = rules.GetGrammarExpr(id);
    if (element.type == Expression::kToken) tokens.insert(element.begin(), element.end());
    if (element.type != Expression::kTokenTagDispatch) continue;
    for (int i = 0; i < element[0]; ++i) tokens.insert(element[1 + 2 * i]);
  }
  return tokens;
}

// Each state of a grammar has a table of tokens, which may take a pass over the vocabulary. This makes as many as time
// allows, so that the engine seldom waits for one and no grammar holds a thread for long.
void prepare(xgrammar::CompiledGrammar::Impl& compiled) {
  const double deadline = grammar::thread_seconds() + kPrepareSeconds;
  const auto& rules = *compiled.grammar.ImplPtr();
  for (int32_t rule = 0; rule < rules.NumRules(); ++rule) {
    const auto& automaton = rules.per_rule_fsms[rule];
    if (!automaton) continue;
    std::unordered_set<int> states;
    automaton->GetFsm().GetReachableStates(&states);
    for (const int state : states) {
      if (!automaton->GetFsm().IsScanableState(state)) continue;
      if (grammar::thread_seconds() > deadline) return;
      compiled.GetAdaptiveTokenMask(xgrammar::ParserState(rule, rules.GetRule(rule).body_expr_id, state,
                                                          xgrammar::ParserState::kNoPrevInputPos, 0));
    }
  }
}

}  // namespace

Grammar::Grammar(const grammar::Vocabulary& vocabulary, const grammar::Source& source)
    : vocab_size(vocabulary.size), stop_tokens(vocabulary.stop_tokens) {
  first_warning.clear();
  const xgrammar::Grammar rules = parse(source, *vocabulary.index);
  check(*rules.ImplPtr());
  xgrammar::GrammarCompiler compiler(*vocabulary.index, /*max_threads=*/1, /*cache_enabled=*/false,
                                     /*max_memory_bytes=*/-1, /*enable_dynamic_compilation=*/true);
  auto result = std::make_shared<xgrammar::CompiledGrammar>(compiler.CompileGrammar(rules));
  if (!first_warning.empty()) refuse("it cannot be enforced in full ({})", first_warning);
  prepare(*result->ImplPtr());
  compiled = std::move(result);

  const std::set<int32_t> named = tokens_named_by_id(*rules.ImplPtr());
  for (const int32_t token : vocabulary.special_tokens) {
    const std::string& text = vocabulary.index->GetDecodedVocab()[token];
    if (!source.may_name_tokens || (!named.contains(token) && source.text.find(text) == std::string::npos)) {
      banned_tokens.push_back(token);
    }
  }
}

size_t Grammar::bytes() const { return compiled->MemorySizeBytes() + banned_tokens.size() * sizeof(int32_t); }

namespace grammar {

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int vocab_size, std::vector<int32_t> stop)
    : size(vocab_size), stop_tokens(std::move(stop)) {
  std::erase_if(stop_tokens, [&](int32_t token) { return token < 0 || token >= size; });
  std::vector<std::string> texts;
  for (int32_t token = 0; token < std::min(size, tokenizer.vocab_size()); ++token) {
    texts.emplace_back(tokenizer.bytes(token));
    if (tokenizer.is_special(token)) special_tokens.push_back(token);
  }
  index = std::make_shared<xgrammar::TokenizerInfo>(texts, xgrammar::VocabType::RAW, size, stop_tokens);
}

std::string builtin_format(const std::string& format) {
  struct Formats : xgrammar::JSONSchemaConverter {
    using JSONSchemaConverter::JSONFormatToRegexPattern;
  };
  return Formats::JSONFormatToRegexPattern(format, /*raw_string=*/true).value_or("");
}

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

Cursor::Cursor(const Grammar& grammar) : matcher_(std::make_unique<xgrammar::GrammarMatcher>(*grammar.compiled)) {}
Cursor::~Cursor() = default;

bool Cursor::advance(int32_t token) { return matcher_->AcceptToken(token); }
bool Cursor::complete() const { return matcher_->IsCompleted(); }
void Cursor::reset() { matcher_->Reset(); }

void Cursor::fill(std::span<uint32_t> bits) {
  auto words = static_cast<int64_t>(bits.size());
  DLTensor tensor{
      .data = bits.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  matcher_->FillNextTokenBitmask(&tensor);
}

}  // namespace grammar
}  // namespace quire
