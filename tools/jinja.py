"""Writes testdata/golden/jinja.json: what Jinja, as transformers sets it up, gives for small templates.

Run it with the Python of the `torch` peer. A template that raises an error gets null.
"""

import copy
import json
from collections.abc import Iterator
from datetime import datetime

from transformers.utils.chat_template_utils import _compile_jinja_template

from common import ROOT

SCHEMA = {"type": "array", "items": {"type": "number", "minimum": 1e-05}, "default": None, "enum": ["a", "it's"]}
CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"sacks": [1, 2.0], "wet": False}}}
CONTEXT = {
    "tools": None,
    "yes": True,
    "zero": 0,
    "minus": -7,
    "half": 2.5,
    "nothing": {},
    "s": " Hello, wOrld_1 é\n",
    "lines": "one\n\n  two\r\nthree\x0c\u2028four\n",
    "odd": "\x1c\xa0a\x00\x7f\u200b\u3000b\\\t🙂'\"\x1f",
    "reply": "<think>\nhm\n</think>\n\nyes </think> no",
    "numbers": [3, 1, 2, 1],
    "words": ["b", "C", "a", "B"],
    "floats": [1.0, 0.1, 1e-05, 1e16, 1.5e300, -0.0, 123456789.125],
    "d": {"b": 1, "C": None, "a": [True, "x"]},
    "schema": SCHEMA,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "3 < 4"},
    ],
}

VALUES = [
    "missing", "none", "true", "false", "0", "7", "1.0", "floats[2]", "''", "'ab'", "'AB'", "[]", "words", "(1, 2)",
    "{}", "d", "namespace(a=1)", "d.items()", "d.keys()", "(numbers | select)", "raise_exception",
]  # fmt: skip
TESTS = [
    "defined", "undefined", "none", "boolean", "true", "false", "integer", "float", "number", "string", "mapping",
    "iterable", "sequence", "callable", "escaped", "sameas none", "sameas false", "eq 1", "ne ''", "in [0, 'ab', none]",
]  # fmt: skip
# Each of these is applied to every kind of value that JSON has, and to one that is undefined.
PLAIN_VALUES = [
    "missing", "tools", "yes", "zero", "minus", "half", "floats[2]", "''", "'12'", "s", "[]", "words", "nothing", "d",
]  # fmt: skip
FORMS = [
    "X", "[X]", "X ~ '|'", "X | string", "X | safe", "X | e", "X | trim", "X | upper", "X | lower", "X | title",
    "X | capitalize", "X | replace('e', 'E')", "X | center(9)", "X | wordcount", "X | default('-')",
    "X | default('-', true)", "X | int", "X | int(5)", "X | float", "X | length", "X | list", "X | first", "X | last",
    "X | join('+')", "X | reverse | list", "X | sort", "X | select | list", "X | map('string') | list",
    "X | items | list", "X | tojson", "X | indent", "not X", "X or 'or'", "X and 'and'", "X == none", "X == 0",
    "'b' in X", "X in ['12', 0]", "X in d", "X.b", "X['b']", "X[0]", "X[-1]", "X[1:]", "X.items is defined",
    "'%s' | format(X)", "'%s' % (X,)", "'{}'.format(X)", "'a' + X",
]  # fmt: skip

# Each line becomes a template that prints its expressions as a list.
EXPRESSIONS = r"""
tools is iterable and tools | length > 0
tools is not none and tools is iterable
floats
floats | join(' ')
floats | tojson
floats | map('string') | list
odd
[odd, lines, "it's", 'say "a"']
messages
schema
(1,)
(1, 'a') + (2,)
{1: 2, none: (), true: {}}
7 / 2, 8 / 2, 7 // 2, -7 // 2, -7 % 3, 7.5 // 2, 2 ** 10, 2 ** -1, 1 + true
numbers[0] / 2, -numbers[0] // 2, -numbers[0] % 2, numbers[0] + 0.5, numbers + words
1 / 0
'ab' * 2, 2 * 'ab', [1] * 2, 'a' * -1
1 < 2 < 3, 'a' < 'B', [1, 2] < [1, 3], 1 == 1.0, true == 1, '1' == 1, [1] == (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
missing == missing, missing == none, missing != ''
1_000, 1e3, 0x1F, 0b11, 0o17, True, None
'a' "b" 'c'
'\x41\u00e9\101\d\'\"\\'
'a' if false
('a' if false) is defined
'a' if false else 'b' if true else 'c'
1 ~ 2 + 3 | string
not 'a' in 'b', 'a' not in 'b', not none is none
-3 | abs, 1 + 2 | string | length
messages.0.role, messages[2].tool_calls.0.function['name'], messages[messages | length - 1].role
not s is string, s is not string or yes, 1 if s is defined else 2
yes is sameas true, 'a' in d.z | default(''), s is in(['a'])
'a' + s if tools else 'b' + s | trim + 'c', 'a' ~ 1 if yes
(tools or {}).get('a'), 'a' in ('a' 'b'), d['it' ~ 'ems'] is mapping
missing.a
messages[9].role
messages[9] is defined
messages[2].content.a is defined
('a' + ('<' | safe) + '"&') ~ ''
('<' | safe) ~ '<'
("'" + (d | tojson | safe)) ~ ''
'<a href="/">\'&' | e | e ~ ''
'%s and %d, %5.2f, %03d, %x, %%' % ('a', 3, 2.5, 7, 255)
'%s' % s
'%s' % numbers
'%(b)s' % d
'%-4s|%4s' | format('a', 'b')
'%(a)s' | format(a=1)
'{} {}'.format('a', 1), '{1}{0}'.format('a', 'b'), '{a}{{}}'.format(a=2)
'{:>4}|{:.2f}|{:03d}|{:,}'.format('a', 2, 7, 1234)
s[1:6], s[:-3], s[::-1], s[-3:], s[::2], s[50:], s[5:1:-1], s[-2], s[50] is defined
numbers[1:], numbers[:-1], numbers[::-1], numbers[-9:9], numbers[3:1], numbers[none:2], numbers[-2::-1], (1, 2)[1:]
messages[1:][::-1][0].role
range(3) | list, range(1, 7, 2) | list, range(3, -1, -1) | list
range(0) | list, range(5)[1:3] | list, range(4) | length
s.strip(), s.lstrip(), s.rstrip(), s.strip(' H\né'), s.lstrip(none), s.rstrip('\n'), s.strip('')
odd.strip(), odd | trim, odd.split(), '\x1c'.isspace(), ''.isspace()
s | trim(' \n'), s | trim(chars=' H')
s.split(), s.split(' '), s.split(', '), s.split(none, 1), s.split(' ', 2), s.split(' ', 0), s.split(' ', -1)
s.split(maxsplit=1), s.split(sep='l', maxsplit=2), ''.split(), ''.split(','), ' a '.split(none, 1), ' a '.split(none, 0)
s.rsplit(), s.rsplit(' ', 1), s.rsplit(none, 1), s.rsplit('l', maxsplit=2), 'aaa'.rsplit('aa')
s.split('')
reply.split('</think>')[0].rstrip('\n').split('<think>')[-1].lstrip('\n')
reply.split('</think>') | last | trim
lines.splitlines(), lines.splitlines(true), lines.splitlines(keepends=true), ''.splitlines(), '\n\r'.splitlines()
reply.partition('</think>'), reply.rpartition('</think>'), s.partition('?'), s.rpartition('?')
reply.removeprefix('<think>'), reply.removesuffix('no'), s.removeprefix('?'), s.removesuffix('')
s.find('l'), s.find('l', 5), s.find('l', -8, -1), s.find('?')
s.rfind('l'), s.rfind('l', 0, 5), s.find('\n'), s.find('', 99)
s.index('o'), s.rindex('l'), s.index('l', 4), s.count('l'), s.count('l', 4), s.count('')
s.index('?')
s.startswith(' H'), s.startswith(('a', ' ')), s.startswith('H', 1)
s.endswith('\n'), s.endswith(('a', 'b')), s.endswith('o', 0, 6)
s.replace('l', 'L'), s.replace('l', '', 2), 'ab'.replace('', '-')
s | replace('l', 1, 1), s | replace('l', 'L', count=2)
s.upper(), s.lower(), s.title(), s.capitalize(), 'Straße'.casefold(), 'ÉA b'.capitalize()
"it's a-b_c (d) 1e x.y".title(), "it's a-b_c (d) 1e x.y" | title
'Ab Cd'.istitle(), 'Ab cd'.istitle(), '1'.istitle(), 'a1'.islower(), 'A1'.isupper(), '1'.isupper()
'12'.isdigit(), '1.2'.isdigit(), ''.isdigit(), '12'.isdecimal()
'²'.isdecimal(), '½'.isnumeric(), 'é'.isalpha(), 'a1'.isalnum()
'é'.ljust(3), 'é'.rjust(3, '.'), 'a'.center(4, '*'), 'ab'.center(5, '*'), '-7'.zfill(4), 'abc'.zfill(2)
', '.join(words), ''.join(d), '-'.join('abc'), '+'.join(words | map('upper')), '-'.join(d.keys())
words.index('a'), numbers.count(1), words.copy(), d.copy(), (1, 2).index(2)
words.index('?')
words.append('d')
words.pop()
d.update({'a': 1})
d.pop('a')
d.get('b'), d.get('C', 1), d.get('z'), d.get('z', 2), d.get('z', none), d.get('z', missing) is defined, d.get(none)
d.keys() | list, d.values() | list, d.items() | list
d.items() | length, 'b' in d.keys(), 1 in d.values(), d.keys() | first
schema.items() | list | length, schema['items'], schema.get('items')
schema.items is mapping, schema.items.type is defined
d['items'] is defined, d['items'] is mapping, d['items']['type'] is defined
'items' in d, d.get is defined, s.items is defined
namespace(items=[1]).items, namespace(a=1).keys is defined, namespace(a=1) | string, namespace(a=1 if tools else 2).a
dict(a=1, b=2), dict(d, z=1), dict([('a', 1)]), dict(d.items()), dict(d | items), dict(**d)
d | dictsort, d | dictsort(true), d | dictsort(reverse=true), {'a': 2, 'b': 1} | dictsort(false, 'value')
words | sort, words | sort(true), words | sort(case_sensitive=true), words | sort(reverse=true, case_sensitive=true)
messages | sort(attribute='role') | map(attribute='role') | list
words | unique | list, words | unique(case_sensitive=true) | list, messages | unique(attribute='role') | list | length
words | min, words | max, words | max(case_sensitive=true)
numbers | max, [] | max, (messages | min(attribute='role')).role
numbers | sum, numbers | sum(start=1), [d, d] | sum(attribute='b'), [[1], [2]] | sum(start=[]), [0.5, 1] | sum
numbers | batch(3) | list, numbers | batch(3, 0) | list
numbers | batch(3, fill_with='') | list, numbers | slice(3) | list
messages | join(', ', attribute='role'), [none, true, [1], d] | join('|'), numbers | join, numbers | join(d=0)
messages | map(attribute='content') | list
messages | map(attribute='tool_calls', default=[]) | map('length') | list
messages[2].tool_calls | map(attribute='function.name') | list
d | items | map(attribute=0) | list, d | items | map('last') | list
words | map('replace', 'a', 'z') | list, words | map('tojson') | join(', '), [d] | map('tojson', indent=1) | list
messages | selectattr('role', 'equalto', 'user') | list | length
messages | rejectattr('role', 'eq', 'user') | list | length
messages | selectattr('role', 'in', ['user', 'tool']) | map(attribute='role') | list
messages | selectattr('tool_calls') | list | length, messages | selectattr('tool_calls', 'undefined') | list | length
messages | selectattr('content', 'string') | list, messages | selectattr('content', 'iterable') | list | length
(messages | selectattr('role', '==', 'tool') | first).content
(messages | selectattr('role', '==', '?') | first) is defined
'some' if messages | selectattr('role', '==', '?') else 'none', 'some' if [] | select | list else 'none'
'user' in messages | map(attribute='role'), words | reject('in', ['a', 'b']) | join, words | select('ne', 'a') | sort
numbers | select('odd') | list, numbers | reject('even') | list
numbers | select('>', 1) | list, numbers | select('le', 1) | sum
6 is divisibleby 3, 6 is divisibleby(4), 1 is not in [2], 'a' is in 'abc', 'trim' is filter, 'odd' is test, 'A' is upper
messages | groupby('role') | map('first') | list
messages | groupby(attribute='role') | map(attribute='grouper') | list
missing | default, missing | d(none), none | default(1, boolean=true)
missing | default(default_value=1), d.z | default([])
'1.9' | int, ' 3 ' | int, 'ff' | int(base=16), '0x1f' | int(0, 16)
'x' | int(default=2), -1.9 | int, '1e3' | float, 'x' | float(2)
2.5 | round, 3.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil')
2.9 | round(method='floor'), 3 | round, 2.5 | round | int
lines | indent(2), lines | indent(2, true), lines | indent(width='> ', blank=true), '' | indent(first=true)
reply | truncate(20), reply | truncate(20, true), reply | truncate(length=12, end='…', leeway=0), s | truncate
['a'] | random, [] | random, range(4, 5) | random
messages | tojson
odd | tojson, odd | tojson(ensure_ascii=true), odd | tojson(true), lines | tojson(ensure_ascii=false)
schema | tojson(indent=2), schema | tojson(indent=0)
schema | tojson(indent='\t'), d | tojson(false, 1), d | tojson(indent=none)
d | tojson(sort_keys=true), d | tojson(separators=(',', ':'))
d | tojson(indent=1, separators=[';', '=']), [[], {}] | tojson(indent=2)
{1: 2, 1.5: 3, false: 4} | tojson, (1, 2) | tojson, 12345678901234567890 | tojson, '</a>&\'' | tojson
d | tojson(unknown=1)
schema.items | tojson
s | unknown
strftime_now is defined, strftime_now('%Y-%m-%d') | length, strftime_now('%%')
raise_exception('no')
"""

STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {# c #}\n  {{ 'd' }}\ne\n",
    "a \n {%- if true -%} \n b {%+ if true +%}\n{{- ' c ' -}} \n{% endif %}{% endif %}\n\n",
    "a\r\n{% if true %}\r\n{{ 'b\r\nc' }}\rd{% endif %}\r\n",
    "{% raw %}{{ a }}{% endraw %}\nb {#- c -#} d",
    "{{ '}}' }}{{ {'a': {'b': 1}} }}{{ [1, 2,] }}",
    "a\n  {% generation %}\n  b{% endgeneration %}\n {%- generation -%} c {%- endgeneration -%} d",
    "{% for x in words %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.length] }}{% endfor %}",
    "{% for x in words %}{{ [loop.first, loop.last, loop.previtem is defined] }}{{ loop.nextitem }}{% endfor %}",
    "{% for x in numbers %}{{ loop.cycle('a', 'b') }}{{ loop.changed(x > 1) }}{{ loop.depth }}{% endfor %}",
    "{% for x in numbers if x > 1 %}{{ [x, loop.index, loop.last, loop.length] }}{% endfor %}",
    "{% for x in numbers | select('odd') %}{{ [x, loop.last, loop.length, loop.revindex] }}{% endfor %}",
    "{% for x in 'ab' %}{{ [x, loop.last] }}{% endfor %}{% for k in d %}{{ [k, loop.last] }}{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{{ [', ' if not loop.last] }}{% endfor %}",
    "{% for k, v in d | items if k != 'b' %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, (2, 3))] %}{{ c }}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in [] %}a{% else %}c{% endfor %}",
    "{% for x in numbers %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in [[1, [2]], 3] recursive %}{{ '<' + loop(x) + '>' if x is iterable else x }}{% endfor %}",
    "{% set a = 1 %}{% for x in numbers %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}",
    "{% for x in numbers %}{{ b is defined }}{% set b = x %}{% endfor %}{{ b is defined }}{{ x is defined }}",
    "{% if true %}{% set a = 1 %}{% endif %}{% with a = 2 %}{{ a }}{% endwith %}{{ a }}",
    "{% set a, b = 1, 2 %}{% set c, _, e = 'x=y'.partition('=') %}{{ [a, b, c, e] }}",
    "{% set messages = messages[1:] %}{{ messages | length }}",
    "{% set a %} x {% endset %}{% set b | trim %} y {% endset %}{{ a + '<' + b }}{% filter upper %}z{% endfilter %}",
    "{% set n = namespace(a=[], b='') %}{% for x in words %}{% set n.a = n.a + [x] %}{% endfor %}{{ [n.a, n.c] }}",
    "{% set n = namespace({'a': 1}, b=2) %}{% set n.c %}x{% endset %}{{ [n.a, n['b'], n.c] }}",
    "{% set d.a = 1 %}",
    "{% macro m(a, b=2, c=none) %}{{ [a, b, c] }}{% endmacro %}{{ m(1, c=3) + '<' }}{{ m(*[4], **{'b': 5}) }}",
    "{% macro m(a, b) %}{{ b is defined }}{{ s }}{% endmacro %}{{ m(1) | trim }}{{ [m is callable, m is mapping] }}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(3) }}",
    "{% macro a() %}{{ b() }}{{ late }}{% endmacro %}{% macro b() %}b{% endmacro %}{% set late = 1 %}{{ a() }}",
    "{% for x in words %}{% generation %}{{ x }}{{ loop.index }}{% set y = 1 %}{% endgeneration %}{{ y }}{% endfor %}",
    "{% for x in words %}{% set outer = loop %}{% for y in 'a' %}{{ outer.index }}{% endfor %}{% endfor %}",
    "{% set a = 1 if tools %}{{ a is defined }}{% set b = words[0], 2 %}{{ b }}",
    "{% if tools is not defined or tools is none: %}a{% else: %}b{% endif %}",
    "{% set tools = tools or [] %}{% for x in words[1:] | reverse %}{{ x }}{{ loop.last }}{% endfor %}",
    "{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% call(x) m() %}{{ x }}{% endcall %}",
    "{% set comma = joiner() %}{% for x in words %}{{ comma() }}{{ x }}{% endfor %}",
    "{% if false %}{{ s | unknown }}{% endif %}a",
]

TIME = datetime(2025, 3, 7, 15, 4, 5, 6007)
TIME_FORMATS = ["%d %b %Y", "%B %-d, %Y", "%Y年%m月%d日", "%%z%", "%Y-%m-%dT%H:%M:%S.%f%z"]
TIME_FORMATS += [f"%{letter}" for letter in "aAcCDeFGhIjpRTuUVwWxXyZ"]


def templates() -> Iterator[str]:
    """Yield the source of every test template."""
    for test in TESTS:
        yield " ".join(f"{{{{ {value} is {test} }}}}" for value in VALUES)
    for form in FORMS:
        # The values that Jinja takes share a template. For the others, the engine may be more lenient than Jinja.
        cases = [f"{{{{ {form.replace('X', value)} }}}}" for value in PLAIN_VALUES]
        yield "¦".join(case for case in cases if render(case) is not None)
    for expression in EXPRESSIONS.strip().splitlines():
        yield f"{{{{ [{expression}] }}}}"
    yield from STATEMENTS


def render(source: str) -> str | None:
    """Render a template as transformers does, or return None if it raises an error."""
    try:
        # The context is copied, since `indent` changes a list that it is given.
        return str(_compile_jinja_template(source).render(copy.deepcopy(CONTEXT)))
    except Exception:  # A template can raise any of Python's errors.
        return None


def main() -> None:
    golden = {
        "context": CONTEXT,
        "templates": {source: render(source) for source in templates()},
        "time": TIME.isoformat(),
        "strftime": {form: TIME.strftime(form) for form in TIME_FORMATS},
    }
    (ROOT / "testdata/golden/jinja.json").write_text(json.dumps(golden, indent=0) + "\n")


if __name__ == "__main__":
    main()
