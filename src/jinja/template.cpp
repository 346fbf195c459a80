// The interpreter.

#include "jinja/template.h"

#include <span>

#include "base/error.h"
#include "base/on_exit.h"
#include "jinja/builtins.h"
#include "jinja/lexer.h"
#include "jinja/loop.h"
#include "jinja/print.h"
#include "jinja/syntax.h"

namespace quire::jinja {
namespace {

// Of expressions and blocks together, through every call. It keeps the stack under 1 MB.
constexpr int kMaxDepth = 1000;

// The variables of the template, of one pass through a loop, or of one call. An `if` has none of its own.
class Scope {
 public:
  explicit Scope(const Scope* parent) : parent_(parent) {}

  const Value* find(std::string_view name) const {
    for (const Scope* scope = this; scope; scope = scope->parent_) {
      for (const auto& variable : scope->variables_) {
        if (variable.first == name) return &variable.second;
      }
    }
    return nullptr;
  }

  void set(std::string_view name, Value value) {
    for (auto& variable : variables_) {
      if (variable.first != name) continue;
      variable.second = std::move(value);
      return;
    }
    variables_.emplace_back(name, std::move(value));
  }

  // Expires with this scope. A macro can outlive the scope that it was defined in, by way of a namespace.
  std::weak_ptr<const Scope*> handle() {
    if (!handle_) handle_ = std::make_shared<const Scope*>(this);
    return handle_;
  }

 private:
  const Scope* parent_;
  std::vector<std::pair<std::string_view, Value>> variables_;  // the names belong to the syntax tree
  std::shared_ptr<const Scope*> handle_;
};

// One rendering.
class Interpreter {
 public:
  explicit Interpreter(const Entries& variables) : variables_(variables) {}
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;

  // Namespaces can hold one another in cycles, and in chains of any length.
  ~Interpreter() {
    for (const auto& space : spaces_) space->clear();
  }

  std::string render(const Block& body) {
    std::string out;
    Scope scope(nullptr);
    try {
      run(body, scope, out);
    } catch (const Error& error) {
      fail_at(line_, error.what());
    }
    return out;
  }

 private:
  enum class Flow { onward, break_loop, continue_loop };

  auto descend() {
    Budget::spend_steps(1);
    if (++depth_ > kMaxDepth) fail("calls are nested too deeply");
    const auto ascend = [this] { --depth_; };
    return OnExit<decltype(ascend)>{ascend};
  }

  Flow run(const Block& block, Scope& scope, std::string& out) {
    const auto level = descend();
    for (const Statement& statement : block) {
      line_ = statement.line;
      if (const Flow flow = run(statement, scope, out); flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow run(const Statement& statement, Scope& scope, std::string& out) {
    using enum Statement::Type;
    const std::vector<Expression>& parts = statement.expressions;
    switch (statement.type) {
      case print: append_str(out, evaluate(parts[0], scope)); break;
      case branch:
        for (size_t i = 0; i < statement.blocks.size(); ++i) {
          if (i == parts.size() || evaluate(parts[i], scope).truthy()) return run(statement.blocks[i], scope, out);
        }
        break;
      case loop: return run_loop(statement, evaluate(parts[1], scope), scope, 0, out);
      case set:
      case filter: {
        Scope inner(&scope);
        if (!statement.blocks.empty()) {
          std::string text;
          if (const Flow flow = run(statement.blocks[0], inner, text); flow != Flow::onward) return flow;
          captured_ = Value::string(text);
        }
        const Value value = evaluate(parts.back(), inner);
        statement.type == set ? store(parts[0], value, scope) : append_str(out, value);
        break;
      }
      case with: {
        Scope inner(&scope);
        for (size_t i = 0; i < parts.size(); i += 2) store(parts[i], evaluate(parts[i + 1], scope), inner);
        return run(statement.blocks[0], inner, out);
      }
      case macro: scope.set(parts[0].name, make_macro(statement, scope)); break;
      case call: {
        const Value function = evaluate(parts[0].operands[0], scope);
        Args args = evaluate_arguments(parts[0], scope);
        assign(args.named, Value::string("caller"), make_macro(statement, scope));
        append_str(out, function.call(args));
        break;
      }
      case break_loop: return Flow::break_loop;
      case continue_loop: return Flow::continue_loop;
    }
    return Flow::onward;
  }

  void store(const Expression& target, const Value& value, Scope& scope) {
    if (target.type == Expression::Type::variable) return scope.set(target.name, value);
    if (target.type == Expression::Type::attribute) {
      return set_in_space(evaluate(target.operands[0], scope).space_entries(), Value::string(target.name), value);
    }
    const Value values = iterate(value);
    if (values.items().size() != target.operands.size()) {
      fail("expected {} values to unpack, not {}", target.operands.size(), values.items().size());
    }
    for (size_t i = 0; i < target.operands.size(); ++i) store(target.operands[i], values.items()[i], scope);
  }

  static void set_in_space(Entries& space, const Value& name, const Value& value) {
    if (str(name).starts_with('_')) fail("a name in a namespace may not start with an underscore");
    assign(space, name, value);
  }

  Value make_space(const Args& args) {
    const auto space = spaces_.emplace_back(std::make_shared<Entries>());
    for (const auto& [name, value] : make_entries(args)) set_in_space(*space, name, value);
    return Value::space(space);
  }

  Flow run_loop(const Statement& statement, const Value& source, Scope& scope, int depth, std::string& out) {
    const Expression& target = statement.expressions[0];
    Loop::Condition condition;
    if (statement.expressions.size() == 3) {
      condition = [&](const Value& item) {
        Scope inner(&scope);
        store(target, item, inner);
        return evaluate(statement.expressions[2], inner).truthy();
      };
    }
    Function recurse;
    if (statement.recursive) {
      recurse = [&](const Args& args) {
        std::string text;
        run_loop(statement, args.only(), scope, depth + 1, text);
        return Value::string(text);
      };
    }
    const Value items = iterate(source);
    const auto loop = std::make_shared<Loop>(items, std::move(condition), std::move(recurse), depth);
    const auto finish = [&] { loop->finish(); };
    const OnExit<decltype(finish)> guard{finish};
    const Value variable = Value::loop(loop, items);

    bool completed = false;  // Jinja runs the else unless some pass has reached the end of the body
    while (const Value* item = loop->advance()) {
      Scope inner(&scope);
      inner.set("loop", variable);
      store(target, *item, inner);
      const Flow flow = run(statement.blocks[0], inner, out);
      if (flow == Flow::break_loop) break;
      completed |= flow == Flow::onward;
    }
    Scope inner(&scope);
    return completed ? Flow::onward : run(statement.blocks[1], inner, out);
  }

  Value make_macro(const Statement& macro, Scope& scope) {
    return Value::function([this, &macro, handle = scope.handle()](const Args& args) {
      const auto home = handle.lock();
      if (!home) fail("a macro is called after the block that defined it has ended");
      Scope inner(*home);
      bind_parameters(macro.signature, args, inner);
      std::string text;
      run(macro.blocks[0], inner, text);
      return Value::string(text);
    });
  }

  void bind_parameters(const Signature& signature, const Args& args, Scope& scope) {
    Entries named = args.named;
    const auto take = [&](std::string_view name) -> std::optional<Value> {
      const Value* found = find(named, name);
      if (!found) return std::nullopt;
      Value value = *found;
      std::erase_if(named, [&](const auto& entry) { return entry.first.text() == name; });
      return value;
    };
    std::span rest(args.positional);
    for (const auto& [name, fallback] : signature.parameters) {
      if (!rest.empty()) {
        scope.set(name, std::exchange(rest, rest.subspan(1))[0]);
      } else if (const std::optional<Value> value = take(name)) {
        scope.set(name, *value);
      } else {
        scope.set(name, fallback ? evaluate(*fallback, scope) : Value::undefined("'" + name + "' was not passed"));
      }
    }
    if (signature.caller) scope.set("caller", take("caller").value_or(Value::undefined("there is no caller")));
    if (!signature.varargs && !rest.empty()) fail("the macro takes at most {} arguments", signature.parameters.size());
    if (!signature.kwargs && !named.empty()) fail("unexpected argument '{}'", named[0].first.text());
    if (signature.varargs) scope.set("varargs", Value::tuple({rest.begin(), rest.end()}));
    if (signature.kwargs) scope.set("kwargs", Value::dict(std::move(named)));
  }

  Value look_up(std::string_view name, const Scope& scope) {
    if (const Value* value = scope.find(name)) return *value;
    if (const Value* value = find(variables_, name)) return *value;
    if (name == "namespace") return Value::function([this](const Args& args) { return make_space(args); });
    return find_global(name);
  }

  // Every operand but the first.
  Args evaluate_arguments(const Expression& call, const Scope& scope) {
    Args args;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      if (argument.type == Expression::Type::keyword) {
        assign(args.named, argument.value, evaluate(argument.operands[0], scope));
      } else if (argument.type == Expression::Type::spread) {
        for (const Value& item : iterate(evaluate(argument.operands[0], scope))) args.positional.push_back(item);
      } else if (argument.type == Expression::Type::spread_dict) {
        const Value dict = evaluate(argument.operands[0], scope);
        for (const auto& [name, value] : dict.entries()) assign(args.named, Value::string(name.text()), value);
      } else {
        args.positional.push_back(evaluate(argument, scope));
      }
    }
    line_ = call.line;
    return args;
  }

  Items evaluate_all(std::span<const Expression> expressions, const Scope& scope) {
    Items items;
    items.reserve(expressions.size());
    for (const Expression& expression : expressions) items.push_back(evaluate(expression, scope));
    return items;
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    using enum Expression::Type;
    const auto level = descend();
    switch (expression.type) {
      case constant: return expression.value;
      case captured: return captured_;
      case variable: return look_up(expression.name, scope);
      case list: return Value::list(evaluate_all(expression.operands, scope));
      case tuple: return Value::tuple(evaluate_all(expression.operands, scope));
      case dict: {
        const Items items = evaluate_all(expression.operands, scope);
        Entries entries;
        for (size_t i = 0; i < items.size(); i += 2) assign(entries, items[i], items[i + 1]);
        return Value::dict(std::move(entries));
      }
      default: return operate(expression, evaluate(expression.operands[0], scope), scope);
    }
  }

  // Finishes an expression whose first operand has the value `first`.
  Value operate(const Expression& expression, Value first, const Scope& scope) {
    using enum Expression::Type;
    const auto operand = [&](size_t index) {
      Value value = evaluate(expression.operands[index], scope);
      line_ = expression.line;
      return value;
    };
    line_ = expression.line;
    switch (expression.type) {
      case attribute: return get_attribute(first, expression.name);
      case item: return get_item(first, operand(1));
      case slice: {
        const Items bounds = evaluate_all(std::span(expression.operands).subspan(1), scope);
        return get_slice(first, bounds[0], bounds[1], bounds[2]);
      }
      case call: return first.call(evaluate_arguments(expression, scope));
      case filter: return apply_filter(expression.name, first, evaluate_arguments(expression, scope));
      case test: return Value::boolean(apply_test(expression.name, first, evaluate_arguments(expression, scope)));
      case logical_not: return Value::boolean(!first.truthy());
      case logical_and: return first.truthy() ? operand(1) : first;
      case logical_or: return first.truthy() ? first : operand(1);
      case negative:
        if (first.is(Kind::real)) return Value::real(-first.as_real());
        return apply(Operator::subtract, Value::integer(0), first);
      case binary: return apply(expression.operators[0], first, operand(1));
      case comparison:
        for (size_t i = 0; i < expression.operators.size(); ++i) {
          Value second = operand(i + 1);
          if (!apply(expression.operators[i], first, second).truthy()) return Value::boolean(false);
          first = std::move(second);
        }
        return Value::boolean(true);
      case conditional:
        if (first.truthy()) return operand(1);
        return expression.operands.size() == 3 ? operand(2) : Value::undefined("an 'if' without an 'else' was false");
      default: fail_check("an argument stands only in a call", __FILE__, __LINE__);
    }
  }

  const Entries& variables_;
  std::vector<std::shared_ptr<Entries>> spaces_;
  Value captured_;  // read at once, as the leftmost leaf of a filter chain
  int line_ = 1, depth_ = 0;
};

}  // namespace

Template::Template(std::string_view source) : body_(std::make_shared<const Block>(parse(source))) {}

std::string Template::render(const Entries& variables, const Limits& limits) const {
  const Budget budget(limits);
  return Interpreter(variables).render(*body_);
}

}  // namespace quire::jinja
