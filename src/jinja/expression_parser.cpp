#include "jinja/expression_parser.h"

#include <algorithm>

#include "base/error.h"

namespace quire::jinja {
namespace {

// These bound the recursion of the parser and of the tree's destructor. A long `a + b + ...` is tall without nesting.
constexpr int kMaxNesting = 100, kMaxHeight = 500;

struct Infix {
  std::string_view spelling;
  Operator op;
  int precedence;  // 0 for a comparison; all group to the left, even `**`
};

constexpr int kTightest = 4;
constexpr Infix kInfixes[] = {
    {"==", Operator::equal, 0},      {"!=", Operator::not_equal, 0},    {"<", Operator::less, 0},
    {"<=", Operator::less_equal, 0}, {">", Operator::greater, 0},       {">=", Operator::greater_equal, 0},
    {"in", Operator::in, 0},         {"+", Operator::add, 1},           {"-", Operator::subtract, 1},
    {"~", Operator::concatenate, 2}, {"*", Operator::multiply, 3},      {"/", Operator::divide, 3},
    {"%", Operator::modulo, 3},      {"//", Operator::floor_divide, 3}, {"**", Operator::power, kTightest}};

std::optional<Operator> accept_infix(ExpressionParser& parser, int precedence) {
  if (precedence == 0 && parser.at("in", 1) && parser.accept("not") && parser.accept("in")) return Operator::not_in;
  for (const Infix& infix : kInfixes) {
    if (infix.precedence == precedence && parser.accept(infix.spelling)) return infix.op;
  }
  return std::nullopt;
}

}  // namespace

ExpressionParser::Level::Level(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > kMaxNesting) fail_at(parser.peek().line, "the template is nested too deeply");
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view spelling, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.type == Token::Type::name || token.type == Token::Type::symbol) && token.spelling == spelling;
}

bool ExpressionParser::accept(std::string_view spelling) {
  const bool found = at(spelling);
  if (found) next();
  return found;
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!accept(spelling)) fail_expected(fmt::format("'{}'", spelling));
}

const std::string& ExpressionParser::expect_name() {
  if (peek().type != Token::Type::name) fail_expected("a name");
  return next().spelling;
}

void ExpressionParser::fail_expected(std::string_view what) const {
  const std::string& found = peek().spelling;
  fail_at(peek().line, fmt::format("expected {0}, not {1}{2}{1}", what, at(found) ? "'" : "", found));
}

bool ExpressionParser::named_since(size_t position, std::string_view variable) const {
  for (size_t i = position; i < position_; ++i) {
    if (tokens_[i].spelling == variable && tokens_[i - 1].spelling != ".") return true;
  }
  return false;
}

void ExpressionParser::attach(Expression& parent, Expression child) const {
  parent.height = std::max(parent.height, child.height + 1);
  if (parent.height > kMaxHeight) fail_at(peek().line, "an expression is too long");
  parent.operands.push_back(std::move(child));
}

Expression ExpressionParser::make(Type type, std::string name) const {
  return {.type = type, .line = tokens_[position_ - 1].line, .name = std::move(name)};
}

Expression ExpressionParser::constant(Value value) const {
  Expression result = make(Type::constant);
  result.value = std::move(value);
  return result;
}

Expression ExpressionParser::wrap(Type type, Expression first) const {
  Expression result = make(type);
  attach(result, std::move(first));
  return result;
}

// Steps over the commas of a bracketed list, the last of which is optional, and over its end.
bool ExpressionParser::more_before(std::string_view close, bool first) {
  if (!first && !at(close)) expect(",");
  return !accept(close);
}

Expression ExpressionParser::tuple(bool with_conditional) {
  Expression first = with_conditional ? expression() : disjunction();
  if (!at(",")) return first;
  Expression result = wrap(Type::tuple, std::move(first));
  while (accept(",") && !at(")") && peek().type != Token::Type::end_tag) {
    attach(result, with_conditional ? expression() : disjunction());
  }
  return result;
}

Expression ExpressionParser::target() {
  const Level level(*this);
  Expression result = make(Type::tuple);
  do {
    if (accept("(")) {
      attach(result, target());
      expect(")");
      continue;
    }
    Expression variable = make(Type::variable, expect_name());
    if (accept(".")) {
      variable = wrap(Type::attribute, std::move(variable));
      variable.name = expect_name();
    }
    attach(result, std::move(variable));
  } while (accept(",") && !at(")"));
  if (result.operands.size() > 1 || tokens_[position_ - 1].spelling == ",") return result;
  return std::move(result.operands[0]);
}

Expression ExpressionParser::expression() {
  const Level level(*this);
  Expression result = disjunction();
  while (accept("if")) {
    Expression conditional = wrap(Type::conditional, disjunction());
    attach(conditional, std::move(result));
    if (accept("else")) attach(conditional, expression());
    result = std::move(conditional);
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (accept("or")) {
    result = wrap(Type::logical_or, std::move(result));
    attach(result, conjunction());
  }
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (accept("and")) {
    result = wrap(Type::logical_and, std::move(result));
    attach(result, negation());
  }
  return result;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Level level(*this);
  return wrap(Type::logical_not, negation());
}

Expression ExpressionParser::comparison() {
  Expression result = binary(1);
  std::optional<Operator> op = accept_infix(*this, 0);
  if (op) result = wrap(Type::comparison, std::move(result));
  for (; op; op = accept_infix(*this, 0)) {
    result.operators.push_back(*op);
    attach(result, binary(1));
  }
  return result;
}

Expression ExpressionParser::binary(int precedence) {
  if (precedence > kTightest) return filters_and_tests(unary());
  Expression result = binary(precedence + 1);
  while (const std::optional<Operator> op = accept_infix(*this, precedence)) {
    result = wrap(Type::binary, std::move(result));
    result.operators.push_back(*op);
    attach(result, binary(precedence + 1));
  }
  return result;
}

Expression ExpressionParser::unary() {
  if (!at("-") && !at("+")) return postfix(primary());
  const Level level(*this);
  const bool minus = next().spelling == "-";
  Expression negative = wrap(Type::negative, unary());
  if (minus) return negative;
  return wrap(Type::negative, std::move(negative));
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(Value::boolean(true));
  if (accept("false") || accept("False")) return constant(Value::boolean(false));
  if (accept("none") || accept("None")) return constant({});
  if (peek().type == Token::Type::name) return make(Type::variable, next().spelling);
  if (peek().type == Token::Type::literal) {
    if (!peek().value.is(Kind::string)) return constant(next().value);
    std::string text;
    while (peek().type == Token::Type::literal && peek().value.is(Kind::string)) text += next().value.text();
    return constant(Value::string(text));
  }
  if (accept("(")) {
    Expression result = at(")") ? make(Type::tuple) : tuple();
    expect(")");
    return result;
  }
  if (!at("[") && !at("{")) fail_expected("an expression");
  const bool is_dict = next().spelling == "{";
  Expression result = make(is_dict ? Type::dict : Type::list);
  while (more_before(is_dict ? "}" : "]", result.operands.empty())) {
    attach(result, expression());
    if (!is_dict) continue;
    expect(":");
    attach(result, expression());
  }
  return result;
}

Expression ExpressionParser::postfix(Expression subject) {
  while (true) {
    if (accept("(")) {
      subject = with_arguments(wrap(Type::call, std::move(subject)));
    } else if (accept("[")) {
      subject = subscript(std::move(subject));
    } else if (!accept(".")) {
      return subject;
    } else if (peek().value.is(Kind::integer)) {
      subject = wrap(Type::item, std::move(subject));
      attach(subject, constant(next().value));
    } else {
      subject = wrap(Type::attribute, std::move(subject));
      subject.name = expect_name();
    }
  }
}

Expression ExpressionParser::subscript(Expression subject) {
  Expression result = wrap(Type::item, std::move(subject));
  attach(result, at(":") ? constant({}) : expression());
  if (at(":")) {
    result.type = Type::slice;
    for (int i = 0; i < 2; ++i) attach(result, accept(":") && !at(":") && !at("]") ? expression() : constant({}));
  }
  expect("]");
  return result;
}

Expression ExpressionParser::filters_and_tests(Expression subject) {
  while (true) {
    if (accept("|")) {
      subject = filter(std::move(subject));
    } else if (accept("is")) {
      subject = test(std::move(subject));
    } else if (accept("(")) {
      subject = with_arguments(wrap(Type::call, std::move(subject)));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::filter(Expression subject) {
  Expression result = wrap(Type::filter, std::move(subject));
  result.name = expect_name();
  if (accept("(")) return with_arguments(std::move(result));
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  Expression result = wrap(Type::test, std::move(subject));
  result.name = expect_name();
  const bool at_word = peek().type == Token::Type::name && !at("else") && !at("or") && !at("and");
  if (accept("(")) {
    result = with_arguments(std::move(result));
  } else if (at_word || peek().type == Token::Type::literal || at("[") || at("{")) {
    attach(result, postfix(primary()));
  }
  if (negated) return wrap(Type::logical_not, std::move(result));
  return result;
}

Expression ExpressionParser::with_arguments(Expression callee) {
  while (more_before(")", callee.operands.size() == 1)) {
    if (accept("*")) {
      attach(callee, wrap(Type::spread, expression()));
    } else if (accept("**")) {
      attach(callee, wrap(Type::spread_dict, expression()));
    } else if (at("=", 1)) {
      const Value name = Value::string(expect_name());
      next();
      attach(callee, wrap(Type::keyword, expression()));
      callee.operands.back().value = name;
    } else {
      attach(callee, expression());
    }
  }
  return callee;
}

}  // namespace quire::jinja
