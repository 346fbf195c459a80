#pragma once

#include <optional>

#include "jinja/operators.h"
#include "jinja/value.h"

// The parsed form of a template.
namespace quire::jinja {

struct Expression {
  // Beside each type, its operands.
  enum class Type {
    constant,     // none; `value`
    variable,     // none; `name`
    list,         // the items
    tuple,        // the items
    dict,         // keys and values in turn
    attribute,    // the object; `name`
    item,         // the object, the key
    slice,        // the object, start, stop, step
    call,         // the function, its arguments
    filter,       // the subject, the arguments; `name`
    test,         // the subject, the arguments; `name`
    keyword,      // an argument: the value; `value` is its name
    spread,       // an argument: `*items`
    spread_dict,  // an argument: `**entries`
    logical_not,  // one
    logical_and,  // two
    logical_or,   // two
    negative,     // one
    binary,       // two; `operators` holds one
    comparison,   // two or more, with `operators` between them
    conditional,  // the condition, the value if true and, optionally, the value if false
    captured,     // none: the text of the block that this filter chain is applied to
  };

  Type type;
  int line;
  std::vector<Expression> operands;
  std::string name;
  Value value;
  std::vector<Operator> operators;
  int height = 1;  // of this tree
};

struct Statement;
using Block = std::vector<Statement>;

struct Signature {
  struct Parameter {
    std::string name;
    std::optional<Expression> fallback;
  };

  std::vector<Parameter> parameters;
  bool varargs = false, kwargs = false, caller = false;  // a macro accepts each only if its body names it
};

struct Statement {
  // Beside each type, its expressions; then its blocks. A target is a variable, a namespace's attribute or a tuple.
  enum class Type {
    print,          // the value
    branch,         // the conditions; a block for each, and optionally the else
    loop,           // the target, the items and, optionally, a condition; the body, the else
    set,            // the target, the value; optionally, the block to capture
    filter,         // the filter chain; the block to capture
    with,           // targets and values in turn; the body
    macro,          // the variable; the body
    call,           // the call; the body of `caller`
    break_loop,     // nothing
    continue_loop,  // nothing
  };

  Type type;
  int line;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
  Signature signature;     // of a macro, or of a call's body
  bool recursive = false;  // of a loop
};

// Throws Error, with the line.
Block parse(std::string_view source);

}  // namespace quire::jinja
