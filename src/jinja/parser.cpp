// The grammar of statements.

#include <algorithm>

#include "base/error.h"
#include "jinja/expression_parser.h"

namespace quire::jinja {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view source) : in_(tokenize(source)) {}

  // Statements up to the name of a tag in `ends`, which is left to be read; without any, up to the end.
  Block block(std::initializer_list<std::string_view> ends) {
    const ExpressionParser::Level level(in_);
    Block statements;
    while (in_.peek().type != Token::Type::end) {
      const Token& token = in_.next();
      if (token.type == Token::Type::begin_statement &&
          std::ranges::any_of(ends, [&](std::string_view end) { return in_.at(end); })) {
        return statements;
      }
      Statement& statement = statements.emplace_back(Statement{Type::print, token.line});
      if (token.type == Token::Type::text) {
        statement.expressions.push_back(in_.constant(token.value));
        continue;
      }
      if (token.type == Token::Type::begin_print) {
        statement.expressions.push_back(in_.tuple());
      } else {
        read_tag(statement);
      }
      end_tag();
    }
    if (ends.size() > 0) in_.fail_expected(fmt::format("'{}'", *ends.begin()));
    return statements;
  }

 private:
  using Type = Statement::Type;

  bool at_end_tag() const { return in_.peek().type == Token::Type::end_tag; }

  void end_tag() {
    if (!at_end_tag()) in_.fail_expected("the end of the tag");
    in_.next();
  }

  // Reads the rest of a tag and the block after it. Returns which of `ends` closed the block.
  std::string_view read_body(Statement& statement, std::initializer_list<std::string_view> ends) {
    in_.accept(":");
    end_tag();
    statement.blocks.push_back(block(ends));
    return in_.next().spelling;
  }

  void read_tag(Statement& statement) {
    const std::string& tag = in_.expect_name();
    if (tag == "if") return read_branch(statement);
    if (tag == "for") return read_loop(statement);
    if (tag == "set") return read_set(statement);
    if (tag == "macro") return read_macro(statement);
    if (tag == "call") return read_call(statement);
    if (tag == "with") return read_with(statement);
    if (tag == "filter") {
      statement.type = Type::filter;
      statement.expressions.push_back(filter_chain(in_.filter(in_.make(Expression::Type::captured))));
      read_body(statement, {"endfilter"});
    } else if (tag == "generation") {  // marks the assistant's text for training; to a prompt it is only a scope
      statement.type = Type::with;
      read_function_body(statement, "endgeneration");
    } else if (tag == "break" || tag == "continue") {
      if (!in_loop_) fail_at(statement.line, fmt::format("'{}' is outside a loop", tag));
      statement.type = tag == "break" ? Type::break_loop : Type::continue_loop;
    } else {
      fail_at(statement.line, fmt::format("the tag '{}' is misplaced or not supported", tag));
    }
  }

  void read_branch(Statement& statement) {
    statement.type = Type::branch;
    std::string_view end;
    do {
      statement.expressions.push_back(in_.tuple(false));
      end = read_body(statement, {"endif", "elif", "else"});
    } while (end == "elif");
    if (end == "else") read_body(statement, {"endif"});
  }

  void read_loop(Statement& statement) {
    statement.type = Type::loop;
    statement.expressions.push_back(in_.target());
    in_.expect("in");
    statement.expressions.push_back(in_.tuple(false));
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    statement.recursive = in_.accept("recursive");
    const bool outer = std::exchange(in_loop_, true);
    const std::string_view end = read_body(statement, {"endfor", "else"});
    in_loop_ = outer;
    if (end == "else") {
      read_body(statement, {"endfor"});
    } else {
      statement.blocks.emplace_back();
    }
  }

  Expression filter_chain(Expression subject) {
    while (in_.accept("|")) subject = in_.filter(std::move(subject));
    return subject;
  }

  void read_set(Statement& statement) {
    statement.type = Type::set;
    statement.expressions.push_back(in_.target());
    if (in_.accept("=")) return statement.expressions.push_back(in_.tuple());
    statement.expressions.push_back(filter_chain(in_.make(Expression::Type::captured)));
    read_body(statement, {"endset"});
  }

  void read_with(Statement& statement) {
    statement.type = Type::with;
    while (!at_end_tag()) {
      if (!statement.expressions.empty()) in_.expect(",");
      statement.expressions.push_back(in_.target());
      in_.expect("=");
      statement.expressions.push_back(in_.expression());
    }
    read_body(statement, {"endwith"});
  }

  void read_parameters(Signature& signature) {
    in_.expect("(");
    while (in_.more_before(")", signature.parameters.empty())) {
      signature.parameters.push_back({in_.expect_name()});
      if (in_.accept("=")) signature.parameters.back().fallback = in_.expression();
    }
  }

  void read_function_body(Statement& statement, std::string_view end) {
    const size_t start = in_.position();
    const bool outer = std::exchange(in_loop_, false);
    read_body(statement, {end});
    in_loop_ = outer;
    Signature& signature = statement.signature;
    const auto uses = [&](std::string_view name) {
      return in_.named_since(start, name) &&
             std::ranges::count(signature.parameters, name, &Signature::Parameter::name) == 0;
    };
    signature.varargs = uses("varargs");
    signature.kwargs = uses("kwargs");
    signature.caller = uses("caller");
  }

  void read_macro(Statement& statement) {
    statement.type = Type::macro;
    statement.expressions.push_back(in_.make(Expression::Type::variable, in_.expect_name()));
    read_parameters(statement.signature);
    read_function_body(statement, "endmacro");
  }

  void read_call(Statement& statement) {
    statement.type = Type::call;
    if (in_.at("(")) read_parameters(statement.signature);
    statement.expressions.push_back(in_.expression());
    if (statement.expressions[0].type != Expression::Type::call) fail_at(statement.line, "'call' needs a call");
    read_function_body(statement, "endcall");
  }

  ExpressionParser in_;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) { return Parser(source).block({}); }

}  // namespace quire::jinja
