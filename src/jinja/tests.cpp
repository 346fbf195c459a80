// What may follow `is`.

#include "base/error.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

namespace quire::jinja {
namespace {

template <Kind... kKinds>
bool is_kind(const Value& value, const Args& args) {
  args.bind();
  return (value.is(kKinds) || ...);
}

template <Operator kOperator>
bool compares(const Value& value, const Args& args) {
  return apply(kOperator, value, args.only()).truthy();
}

bool leaves(const Value& value, const Value& divisor, int remainder) {
  return equal(apply(Operator::modulo, value, divisor), Value::integer(remainder));
}

using enum Kind;

constexpr Named<Test> kTests[] = {
    {"defined", [](const Value& v, const Args& args) { return !is_kind<undefined>(v, args); }},
    {"undefined", is_kind<undefined>},
    {"none", is_kind<none>},
    {"string", is_kind<string>},
    {"mapping", is_kind<dict>},
    {"iterable", is_kind<undefined, string, list, tuple, range, view, generator, dict, loop>},
    {"sequence", is_kind<undefined, string, list, tuple, range, dict>},
    {"boolean", is_kind<boolean>},
    {"integer", is_kind<integer>},
    {"float", is_kind<real>},
    {"number", is_kind<boolean, integer, real>},
    {"callable", is_kind<undefined, loop, function>},
    {"true", [](const Value& v, const Args& args) { return is_kind<boolean>(v, args) && v.truthy(); }},
    {"false", [](const Value& v, const Args& args) { return is_kind<boolean>(v, args) && !v.truthy(); }},
    {"escaped", [](const Value& v, const Args& args) { return is_kind<string>(v, args) && v.is_markup(); }},
    {"even", [](const Value& v, const Args&) { return leaves(v, Value::integer(2), 0); }},
    {"odd", [](const Value& v, const Args&) { return leaves(v, Value::integer(2), 1); }},
    {"divisibleby", [](const Value& v, const Args& args) { return leaves(v, args.bind("num")[0].value(), 0); }},
    {"lower", [](const Value& v, const Args& args) { return call_method(as_string(v), "islower", args).truthy(); }},
    {"upper", [](const Value& v, const Args& args) { return call_method(as_string(v), "isupper", args).truthy(); }},
    {"sameas", [](const Value& v, const Args& args) { return v.is_same(args.only()); }},
    {"filter", [](const Value& v, const Args&) { return find_filter(str(v)) != nullptr; }},
    {"test", [](const Value& v, const Args&) { return find_test(str(v)) != nullptr; }},
    {"in", compares<Operator::in>},
    {"==", compares<Operator::equal>},
    {"eq", compares<Operator::equal>},
    {"equalto", compares<Operator::equal>},
    {"!=", compares<Operator::not_equal>},
    {"ne", compares<Operator::not_equal>},
    {"<", compares<Operator::less>},
    {"lt", compares<Operator::less>},
    {"lessthan", compares<Operator::less>},
    {"<=", compares<Operator::less_equal>},
    {"le", compares<Operator::less_equal>},
    {">", compares<Operator::greater>},
    {"gt", compares<Operator::greater>},
    {"greaterthan", compares<Operator::greater>},
    {">=", compares<Operator::greater_equal>},
    {"ge", compares<Operator::greater_equal>},
};

}  // namespace

Test find_test(std::string_view name) { return find_named(kTests, name); }

bool apply_test(std::string_view name, const Value& value, const Args& args) {
  const Test test = find_test(name);
  if (!test) fail("there is no test named '{}'", name);
  return test(value, args);
}

}  // namespace quire::jinja
