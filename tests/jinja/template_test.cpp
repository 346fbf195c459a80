// What the comparison with Jinja2 cannot show: limits, error lines and threads.

#include "jinja/template.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/error.h"

namespace quire::jinja {
namespace {

std::string error_of(const std::string& source, const Limits& limits = {}) {
  try {
    return "no error: " + Template(source).render({}, limits).substr(0, 100);
  } catch (const Error& error) {
    return error.what();
  }
}

std::string repeated(const std::string& text, int count) {
  std::string out;
  while (count-- > 0) out += text;
  return out;
}

TEST(Template, ErrorsNameTheLineAndTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"a\n{# b\n #}\n{{ x.y }}", "line 4: 'x' is undefined"},
      {"{{ 'a\nb' }}\r\n{{ 1 +\n'a' }}", "line 3: cannot add int and str"},
      {"{% macro f() %}\n{{ raise_exception('No.') }}{% endmacro %}\n{{ f() }}", "line 2: No."},
      {"\n{% if x %}", "line 2: expected 'endif', not the end of the template"},
      {"\n{{ f(1 2) }}", "line 2: expected ',', not a number"},
      {"\n{{ 'a }}\n\n", "line 2: a string is not closed"},
      {"{% include 'a' %}", "line 1: the tag 'include' is misplaced or not supported"},
      {"{{ 'a' | urlize }}", "line 1: there is no filter named 'urlize'"},
      {"{{ [].append(1) }}", "line 1: 'append' would change a list, which a template may not do"},
      {"{{ 2 ** 200 }}", "line 1: an integer needs more than 128 bits"},
  };
  for (const auto& [source, message] : cases) EXPECT_EQ(error_of(source), message);
}

TEST(Template, NestingIsBounded) {
  for (const char* opening : {"(", "[", "not ", "-", "f(", "1 if 1 else "}) {
    EXPECT_EQ(error_of("{{ " + repeated(opening, 5000) + "1 }}"), "line 1: the template is nested too deeply");
  }
  EXPECT_EQ(error_of(repeated("{% if 1 %}", 5000)), "line 1: the template is nested too deeply");
  EXPECT_EQ(error_of("{{ 1" + repeated("+1", 5000) + " }}"), "line 1: an expression is too long");
  EXPECT_EQ(error_of("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "line 1: calls are nested too deeply");
  EXPECT_EQ(error_of("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}"), "line 1: calls are nested too deeply");
  EXPECT_EQ(error_of("{% set n = namespace(a=1) %}{% for i in range(999) %}{% set n.a = [n.a] %}{% endfor %}"),
            "line 1: a value is nested more than 256 deep");
  EXPECT_EQ(error_of("{% set n = namespace() %}{% set n.a = n %}{{ n }}"),
            "line 1: a namespace that holds itself cannot be printed");
}

TEST(Template, WorkAndSizeAreBounded) {
  const std::string loops = "{% for a in range(1000) %}{% for b in range(1000) %}ab{% endfor %}{% endfor %}";
  EXPECT_EQ(error_of(loops, {.steps = 5000}), "line 1: rendering takes more than 5000 steps");
  EXPECT_EQ(error_of(loops, {.total_bytes = 200'000}), "line 1: rendering makes more than 200000 bytes of values");
  for (const std::string& source : {loops, std::string("{{ 'a' * 10 ** 20 }}"), std::string("{{ [1] * 10 ** 20 }}")}) {
    EXPECT_EQ(error_of(source, {.text_bytes = 5000}), "line 1: rendering makes a text of more than 5000 bytes");
  }
}

TEST(Template, WhatOutlivesItsBlockCannotBeCalled) {
  EXPECT_EQ(error_of("{% set n = namespace() %}{% with %}{% macro f() %}{% endmacro %}{% set n.f = f %}{% endwith %}"
                     "{{ n.f() }}"),
            "line 1: a macro is called after the block that defined it has ended");
  EXPECT_EQ(
      error_of("{% set n = namespace() %}{% for a in [1] recursive %}{% set n.f = loop %}{% endfor %}{{ n.f([]) }}"),
      "line 1: only a running loop that is marked 'recursive' can be called");
}

TEST(Template, ThreadsShareOneTemplate) {
  const Template sum(
      "{% set n = namespace(sum=0) %}{% macro twice(i) %}{{ 2 * i }}{% endmacro %}"
      "{% for i in range(count) %}{% set n.sum = n.sum + twice(i) | int %}{% endfor %}{{ n.sum }}");
  std::vector<std::jthread> threads;
  for (int count = 100; count < 108; ++count) {
    threads.emplace_back([&sum, count] {
      const Entries variables{{Value::string("count"), Value::integer(count)}};
      for (int i = 0; i < 100; ++i) EXPECT_EQ(sum.render(variables), std::to_string(count * (count - 1)));
    });
  }
}

}  // namespace
}  // namespace quire::jinja
