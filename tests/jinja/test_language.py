"""The template language against Jinja2, as Transformers sets it up: the same text, or an error from both."""

# ruff: noqa: E501, SIM905

import itertools
import random
import struct

import pytest
from support.templates import load_reference, render_with_quire, render_with_transformers

VARIABLES = {
    "s": " Héllo wörld\u3000天気 🌦\n",
    "l": [3, 1, 2],
    "d": {"b": 1, "A": [None, True, 1.5], "items": "x", "pop": "y"},
    "people": [{"name": "bo", "age": 3}, {"name": "Al", "age": 5, "pet": {"kind": "cat"}}, {"name": "Cy", "age": 3}],
}

# One template a line; ¶ stands for a line break.
TEMPLATES = r"""
a¶  {% if true %}¶  b¶  {% endif %}  ¶c¶¶
a {% if true %} b {% endif %} ¶  {{ 1 }}¶  {# c #}¶d
  {%+ if true +%}¶a¶ {%- endif -%} ¶ b ¶ {{- 1 -}} ¶ {{+ 2 }}  {#- c -#}  d {#+ e +#}¶f
{% if true %}¶  {% if true %}a{% endif %}  {% endif %}{{ 1 }}  {% if true %}{% endif %}
a¶  {% raw %}¶{{ b }} {% if %}¶  {% endraw %}¶c {%- raw -%} d {%- endraw -%} e
{{ {'a': {'b': 1}} }}{{ '}}' }}{ {{ '%}' }} } {
{{ 'a' "b" '\n\t\x41\u00e9\U0001F326\101\q\'\\' }}{{ 'a\¶b¶c' }}
{% if 0 %}a{% elif [] %}b{% elif 'x' %}c{% else %}d{% endif %}{% if 0: %}{% else: %}e{% endif %}
{% set a = 1 %}{% for i in l %}{{ a }}{% set a = i %}{{ a }}{% endfor %}{{ a }}{{ i }}
{% if true %}{% set a = 1 %}{% endif %}{{ a }}{% with a = 2, b = a %}{{ a }}{{ b }}{% endwith %}{{ a }}
{% set a, (b, c) = 1, 'xy' %}{{ a }}{{ b }}{{ c }}{% set t = 1, %}{{ t }}
{% set a, b = l %}
{% set a %} x{{ 1 }} {% endset %}{% set b | trim | upper %} y {% endset %}[{{ a }}{{ b }}]
{% filter upper | replace('A', 'b') %}a{{ s }}{% endfilter %}
{% set n = namespace({'a': 1}, b=[]) %}{% for i in l %}{% set n.b = n.b + [i] %}{% endfor %}{{ n.b }}{{ n['a'] }}{{ n }}
{% set n = namespace() %}{% set n.a %}x{% endset %}{% set n.b, n.c = 1, 2 %}{{ n.a }}{{ n.c }}{{ n.z is defined }}
{% set n = namespace(_a=1) %}
{% set d.a = 1 %}
{% for i in l %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}{% endfor %}
{% for i in l %}{{ loop.previtem }}-{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{{ loop.changed(i < 3) }}{% endfor %}
{% for i in l if i != 2 %}{{ i }}{{ loop.length }}{{ loop.last }}{% endfor %}
{% set n = namespace(on=true) %}{% for i in l if n.on %}{{ i }}{% set n.on = false %}{% endfor %}
{% for i in l %}{% if i == 1 %}{% continue %}{% elif i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}
{% for i in [] %}a{% else %}b{% endfor %}{% for i in l %}{% break %}{% else %}c{% endfor %}
{% for i in l %}{% for j in l if loop.first %}{{ j }}{% endfor %}{{ loop.index }}{% endfor %}
{% for i in [1, [2, [3]]] recursive %}{{ loop.depth }}:{{ loop(i) if i is iterable else i }}{% endfor %}
{% for k, v in d.items() %}{{ k }}{{ v }}{% endfor %}{% for k in d %}{{ k }}{% endfor %}{% for i in 1, 2 %}i{% endfor %}
{% macro f(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ f(1) }}{{ f(c=2, a=3) }}{{ f() }}{{ f(*l) }}
{% macro f(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, 2, b=3, **{'c': 4}) }}
{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}
{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}
{% macro f() %}{{ g() }}{{ a }}{{ i }}{% endmacro %}{% macro g() %}g{% endmacro %}{% set a = 1 %}{{ f() }}
{% macro f() %}{{ i }}{% set l = 0 %}{% endmacro %}{% for i in l %}{{ f() }}{% endfor %}{{ l }}
{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(100) }}
{% macro f() %}<{{ caller(1) }}>{% endmacro %}{% for i in l %}{% call(a) f() %}{{ a + i }}{% endcall %}{% endfor %}
{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}[{{ a }}]
{% set g = l | select %}{{ g | first }}{{ g | list }}{{ g | list }}{{ 'true' if [] | select }}
{% set j = joiner('+') %}{% for i in l %}{{ j() }}{{ i }}{% endfor %}
{% for g in people | groupby('age') %}{{ g.grouper }}{{ g.list | length }}{{ g[0] }}{% endfor %}
{% if false %}{{ 1 | unknown }}{% endif %}a
{{ 1 | unknown }}
{% break %}
{% if true %}
{% endif %}
{% do l %}
{{ }}
{{ (1 }}
{{ 1 ! 2 }}
{# a
"""

# Expressions, with " ¦ " between those on one line.
EXPRESSIONS = r"""
1_000 ¦ 0x1F ¦ 0b11 ¦ 0o17 ¦ 1e3 ¦ 1.5E-7 ¦ 1e15 ¦ 1e16 ¦ 0.0001 ¦ -0.0 ¦ 0.1 + 0.2 ¦ 2 ** 100 ¦ 2 ** -1 ¦ +1 ¦ -true
2 ** 3 ** 2 ¦ -2 ** 2 ¦ 1 + 2 * 3 ~ 4 ¦ 1 ~ 2 * 3 ¦ -l | length ¦ not 1 in l ¦ 1 not in l ¦ 1 < 2 < 2 ¦ 3 > 2 == 2
0 or '' or 'a' ¦ 1 and [] ¦ 1 if 0 ¦ 1 if 0 else 2 if 0 else 3 ¦ (1,) ¦ () ¦ [1, 2,] ¦ {1: 2, 1.0: 3, (1, 2): 4,}
d.b ¦ d['items'] ¦ d.pop is defined ¦ d['pop'] ¦ d.A.2 ¦ people.1.pet.kind ¦ d.z ¦ d.z.z ¦ none.a ¦ l[-1] ¦ l[3] ¦ l['a']
s[2] ¦ s[-2] ¦ s[2:-2] ¦ s[::-1] ¦ s[9:2:-2] ¦ s[5:2] ¦ s[-99:99] ¦ l[1:] ¦ l[::2] ¦ l[none:2] ¦ l[::0] ¦ d[1:] ¦ l[z:]
[s, "it's", 'a"b\'', '\x00\x7f\xa0\xad\u200d\ue000\U000e0001'] ¦ d.keys() ¦ d.values() ¦ d.items() ¦ [z] ¦ range(3)
range(1, 9, 3) | list ¦ range(3, 0, -1) | list ¦ range(100001) ¦ range(1.5) ¦ dict(a=1) ¦ dict([(1, 2)], b=3)
d.get('b') ¦ d.get('z') ¦ d.get('z', 1) ¦ d.copy() ¦ l.index(2) ¦ l.index(9) ¦ l.count(1) ¦ l.append(1) ¦ d.update({})
s.split() ¦ s.split(none, 1) ¦ s.rsplit(none, 1) ¦ s.split('l') ¦ s.split('l', 1) ¦ s.rsplit('l', maxsplit=1) ¦ s.split('')
''.split() ¦ ''.split('a') ¦ 'a\r\nb\x0b\n\u2028c\n'.splitlines() ¦ 'a\r\nb'.splitlines(true) ¦ s.partition('ö') ¦ s.rpartition('q')
s.strip('\n 🌦H') ¦ s.lstrip() ¦ s.rstrip() ¦ s.strip('') ¦ s.find('w') ¦ s.rfind('l') ¦ s.find('l', 5) ¦ s.find('q') ¦ s.index('q')
s.count('l') ¦ s.count('') ¦ s.startswith(('a', ' H')) ¦ s.startswith('é', 2) ¦ s.endswith('o', 0, 6) ¦ s.startswith(['a'])
s.replace('l', 'L', 2) ¦ 'aé'.replace('', '-') ¦ s.title() ¦ "it's a_b".title() ¦ 'ßİ ΟΔΟΣ Σ'.lower() ¦ 'ßéﬁ'.upper()
'-'.join(['a', 'b']) ¦ '-'.join(l) ¦ 'é'.center(4, '*') ¦ 'ab'.center(5) ¦ 'é'.ljust(3) ¦ 'é'.rjust(3) ¦ '-1'.zfill(4)
'ab'.removeprefix('a') ¦ 'ab'.removesuffix('a') ¦ '12'.isdigit() ¦ ''.isdigit() ¦ 'é1'.isalnum() ¦ 'é'.isalpha() ¦ ' '.isspace()
'{} {}{{}}'.format(1, none) ¦ '{1}{0}{a!r}'.format(1, 2, a='x') ¦ '{:é^6}{:>4}{:05d}'.format('a', 'é', -3) ¦ '{'.format()
'{:,} {:+.2f} {:.1%} {:x} {:.3e} {:.2}'.format(1234567, 2.675, 0.25, 255, 12345.678, 'abc') ¦ '{} {}'.format(1)
'%s %r %d %5.1f %-4s| %03d %x %g %%' % ('a', 'b', 2.7, 1.25, 'é', -5, 255, 1e-5) ¦ '%(b)s' % d ¦ '%s' % l ¦ '%s' % (1, 2)
'%s-%s' | format(1, 'a') ¦ '%(a)s' | format(a=1) ¦ '<' + '&' | safe + '"' ¦ '<' ~ '&' | safe ¦ '<' | e | e ¦ ['a' | safe]
d | tojson(indent=2) ¦ [[], {}] | tojson(indent=0) ¦ d | tojson(indent='\t', sort_keys=true) ¦ s | tojson(true)
d | tojson(separators=(',', ':')) ¦ {1: 2, none: 3, 1.5: (1,)} | tojson ¦ '\x7f\x1f\b"\\/' | tojson ¦ d | tojson(x=1)
'' | default('a') ¦ '' | default('a', true) ¦ z | d('a') ¦ none | default('a') ¦ 'a\n\nb\n' | indent(2, true) ¦ s | trim(' H')
'a\n\nb' | indent('>', blank=true) ¦ 'foo-bar (baz) qUx' | title ¦ s | replace('l', 1, 1) ¦ 'a b c d e f g h' | truncate(6)
'abcdefghijklm' | truncate(5, true, '…', 0) ¦ ' 1_2 ' | int ¦ '1.9' | int ¦ 'x' | int(7) ¦ '0xff' | int(base=16) ¦ '1e3' | float
2.5 | round ¦ 2.675 | round(2) ¦ 1250 | round(-2) ¦ 2.1 | round(0, 'ceil') ¦ -2.15 | round(1, 'floor') ¦ 'inf' | float | tojson
people | sort(attribute='name') ¦ people | sort(true, attribute='age') ¦ people | sort(attribute='age,name') ¦ ['b', 'A', 'a'] | sort
['b', 'C'] | sort(case_sensitive=true) ¦ d | dictsort(true) ¦ {'a': 2, 'b': 1} | dictsort(by='value') ¦ d | dictsort(reverse=true)
people | map(attribute='pet.kind', default='-') | list ¦ people | map(attribute='pet') | list ¦ l | map('default', 1) | list
people | selectattr('pet') | list ¦ people | rejectattr('age', 'eq', 3) | list ¦ l | select('>', 1) | list ¦ l | reject('odd') | list
l | select | length ¦ l | select | tojson ¦ (l | select)[0] ¦ people | join(', ', 'name') ¦ people | sum('age', 1) ¦ l | batch(2, 0) | list
people | max(attribute='age') ¦ people | unique(attribute='age') | list ¦ ['a', 'A'] | unique | list ¦ d | attr('b') ¦ l | min
6 is divisibleby 3 ¦ 6 is divisibleby(4) ¦ 1 is in l ¦ 1 is not in [2] ¦ none is sameas none ¦ 1 is sameas true ¦ 'trim' is filter
1 is defined and 0 is none or 2 ¦ 1 if z is undefined else 2 ¦ s.strip is callable ¦ raise_exception('a') ¦ z() ¦ 1()
"""

OPERANDS = "z none true 0 7 -3 2.5 '' 'é' s [] l (1,2) {} d".split()
OPERATORS = "+ - * / // % ~ == != < >= in and or".split()
FILTERS = (
    "abs capitalize center count default dictsort escape first float indent int items|list join last length list lower "
    "max reverse|list round safe select|list sort string sum title tojson trim unique|list upper wordcount"
).split()
TESTS = (
    "boolean callable defined even false float integer iterable lower mapping none number odd sequence string true "
    "undefined upper"
).split()


def printed(expressions):
    return ["{{ " + expression + " }}" for expression in expressions]


def random_floats():
    generator = random.Random(0)
    floats = [struct.unpack("d", generator.randbytes(8))[0] for _ in range(1000)]
    return [x for x in floats if x - x == 0] + [generator.random() * 10.0**power for power in range(-8, 24)]


def on_operands(expressions, *names):
    """Templates in which the request chooses each named operand, since Jinja2 is slow to compile one per choice."""
    prelude = "".join(f"{{% set {name} = [{', '.join(OPERANDS)}][{name}_index] %}}" for name in names)
    choices = itertools.product(range(len(OPERANDS)), repeat=len(names))
    variables = [{f"{name}_index": index for name, index in zip(names, choice, strict=True)} for choice in choices]
    return [prelude + template for template in printed(expressions)], variables


# The templates, and the sets of further variables that each is rendered with.
SUITES = {
    "statements": ([line.replace("¶", "\n") for line in TEMPLATES.strip("\n").split("\n")], [{}]),
    "expressions": (printed(part for line in EXPRESSIONS.strip().split("\n") for part in line.split(" ¦ ")), [{}]),
    "operators": on_operands([f"a {operator} b" for operator in OPERATORS], "a", "b"),
    "filters": on_operands([f"a | {name}" for name in FILTERS], "a"),
    "tests": on_operands([f"a is {name}" for name in TESTS], "a"),
    "floats": (printed(["x", "x | tojson"]), [{"x": random_floats()}]),
}


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("suite", SUITES)
def test_matches_jinja2(suite, tmp_path):
    templates, variables = SUITES[suite]
    requests = [{"messages": [{"role": "user", "content": ""}], "kwargs": VARIABLES | more} for more in variables]
    reference = load_reference(tmp_path)
    results = render_with_quire((tmp_path, template, requests) for template in templates)
    different, rendered = [], 0
    for template, ours in zip(templates, results, strict=True):
        for i, request in enumerate(requests):
            expected = render_with_transformers(reference, template, request)
            result = ours[i] if isinstance(ours, list) else ours
            rendered += expected is not None
            if result.get("prompt") != expected:
                different.append(f"{template!r} with {variables[i]}: {result}, not {expected!r}")
    total = len(templates) * len(requests)
    print(f"{suite}: {total} cases, {rendered} rendered, {len(different)} different")
    assert not different, "\n".join(different)
    assert rendered > total / 3
