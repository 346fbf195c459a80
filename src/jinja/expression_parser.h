#pragma once

#include "jinja/lexer.h"
#include "jinja/syntax.h"

namespace quire::jinja {

// A position in the tokens, and the grammar of what is inside a tag.
class ExpressionParser {
 public:
  // Counts one level of nesting while it lives.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    ~Level() { --depth_; }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;

   private:
    int& depth_;
  };

  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  bool at(std::string_view spelling, size_t ahead = 0) const;  // a name or a symbol
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  const std::string& expect_name();
  bool more_before(std::string_view close, bool first);
  [[noreturn]] void fail_expected(std::string_view what) const;

  size_t position() const { return position_; }
  bool named_since(size_t position, std::string_view variable) const;

  Expression expression();
  Expression tuple(bool with_conditional = true);  // one expression, or several with commas between them
  Expression target();
  Expression filter(Expression subject);  // after the "|"

  Expression make(Expression::Type type, std::string name = {}) const;
  Expression constant(Value value) const;

 private:
  using Type = Expression::Type;

  Expression wrap(Type type, Expression first) const;
  void attach(Expression& parent, Expression child) const;

  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression binary(int precedence);
  Expression unary();
  Expression primary();
  Expression postfix(Expression subject);
  Expression filters_and_tests(Expression subject);
  Expression subscript(Expression subject);
  Expression test(Expression subject);
  Expression with_arguments(Expression callee);  // after the "("

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace quire::jinja
