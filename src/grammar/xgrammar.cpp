#include "grammar/xgrammar.h"

#include <cpp/grammar_impl.h>
#include <cpp/json_schema_converter.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <set>

#include "grammar/budget.h"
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
  quire::grammar::postpone_budget_check();                                       // the caller is a destructor
  const bool harmless = message.find("is not recognized") != std::string::npos;  // an escaped punctuation mark
  if (level == XGRAMMAR_LOG_LEVEL_WARNING && first_warning.empty() && !harmless) first_warning = message;
}

}  // namespace xgrammar

namespace quire {
namespace {

using grammar::refuse;
using Expression = xgrammar::Grammar::Impl::GrammarExprType;

xgrammar::Grammar parse(const grammar::Source& source, const xgrammar::TokenizerInfo& index) {
  if (source.syntax == grammar::Source::Syntax::ebnf) return xgrammar::Grammar::FromEBNF(source.text);
  if (source.syntax == grammar::Source::Syntax::lark) {
    std::vector<xgrammar::NamedGrammar> named;
    named.reserve(source.named.size());
    for (const auto& [name, ebnf] : source.named) named.push_back({name, xgrammar::Grammar::FromEBNF(ebnf)});
    return xgrammar::Grammar::FromLark(source.text, index, named);
  }
  auto result = xgrammar::Grammar::FromStructuralTag(source.text, index);
  if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&result)) {
    refuse("{}", std::visit([](const std::exception& reason) { return reason.what(); }, *error));
  }
  return std::get<xgrammar::Grammar>(std::move(result));
}

// Refuses a grammar that has a rule which can be entered but never left.
void check(const xgrammar::Grammar::Impl& rules) {
  std::vector<grammar::Needs> needs;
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
      }
    }
  }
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

}  // namespace

Grammar::Grammar(std::shared_ptr<const grammar::Vocabulary> shared, const grammar::Source& source, bool lazy)
    : vocabulary(std::move(shared)), outline(source.outline) {
  first_warning.clear();
  const xgrammar::Grammar rules = parse(source, *vocabulary->index);
  check(*rules.ImplPtr());
  xgrammar::GrammarCompiler compiler(*vocabulary->index, /*max_threads=*/1, /*cache_enabled=*/false,
                                     /*max_memory_bytes=*/-1, lazy);
  compiled = std::make_shared<xgrammar::CompiledGrammar>(compiler.CompileGrammar(rules));
  if (!first_warning.empty()) refuse("it cannot be enforced in full ({})", first_warning);

  const std::set<int32_t> named = tokens_named_by_id(*rules.ImplPtr());
  for (const int32_t token : vocabulary->special_tokens) {
    const std::string_view text = vocabulary->text(token);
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

std::string_view Vocabulary::text(int32_t token) const {
  const std::vector<std::string>& texts = index->GetDecodedVocab();
  return token >= 0 && token < std::ssize(texts) ? texts[token] : std::string_view();
}

std::vector<int32_t> Vocabulary::starting_with(std::string_view prefix) const {
  const auto start = [&](const auto& entry) { return std::string_view(entry.second).substr(0, prefix.size()); };
  std::vector<int32_t> tokens;
  for (const auto& entry : std::ranges::equal_range(index->GetSortedDecodedVocab(), prefix, {}, start)) {
    tokens.push_back(entry.first);
  }
  return tokens;
}

const std::vector<int32_t>& Vocabulary::containing(const std::string& part) const {
  const std::scoped_lock lock(mutex_);
  if (const auto known = containing_.find(part); known != containing_.end()) return known->second;
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < size; ++token) {
    if (text(token).find(part) != std::string_view::npos) tokens.push_back(token);
  }
  return containing_.emplace(part, std::move(tokens)).first->second;
}

std::string builtin_format(const std::string& format) {
  struct Formats : xgrammar::JSONSchemaConverter {
    using JSONSchemaConverter::JSONFormatToRegexPattern;
  };
  return Formats::JSONFormatToRegexPattern(format, /*raw_string=*/true).value_or("");
}

Cursor::Cursor(const Grammar& grammar)
    : grammar_(grammar),
      matcher_(std::make_unique<xgrammar::GrammarMatcher>(*grammar.compiled)),
      unique_(grammar.outline) {}
Cursor::~Cursor() = default;

bool Cursor::advance(int32_t token) {
  if (grammar_.outline.values.empty()) return matcher_->AcceptToken(token);
  const std::string_view text = grammar_.vocabulary->text(token);
  if (!unique_.allows(text) || !matcher_->AcceptToken(token)) return false;
  unique_.add(text);
  return true;
}

bool Cursor::advance(std::string_view text) {
  if (!unique_.allows(text) || !matcher_->AcceptString(std::string(text))) return false;
  unique_.add(text);
  return true;
}

bool Cursor::complete() const { return matcher_->IsCompleted(); }

void Cursor::reset() {
  matcher_->Reset();
  unique_ = UniqueStrings(grammar_.outline);
}

void Cursor::fill(std::span<uint32_t> bits) {
  auto words = static_cast<int64_t>(bits.size());
  DLTensor tensor{
      .data = bits.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  matcher_->FillNextTokenBitmask(&tensor);
  if (grammar_.outline.values.empty()) return;
  for (const int32_t token : grammar_.vocabulary->containing("\"")) {
    uint32_t& word = bits[token / 32];
    const uint32_t bit = 1U << (token % 32);
    if ((word & bit) != 0 && !unique_.allows(grammar_.vocabulary->text(token))) word &= ~bit;
  }
}

}  // namespace grammar
}  // namespace quire
