import tracemalloc

import pytest

from plait.errors import TemplateError
from plait.text import budget
from plait.text.sandbox import MAX_SOURCE, Template


def repeated(step, start="'ab'"):
    return "{% set ns = namespace(a=" + start + ") %}{% for i in range(999) %}" + step + "{% endfor %}{{ ns.a }}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ '{0.__class__.__base__}'.format('') }}",
        "{{ ('' | attr('__class__')).mro() }}",
        "{{ items.append(1) }}",
        "{{ dict.clear(table) }}",
        "{% include 'other.jinja' %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% if %}",
        "{{ " + "(" * 5000 + ")" * 5000 + " }}",
        " " * (MAX_SOURCE + 1),
    ],
    ids=lambda source: source[:40],
)
def test_escapes_and_nonsense_get_one_line(source):
    with pytest.raises(TemplateError) as caught:
        Template(source).render({"items": [], "table": {"a": 1}})
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.05)
    with pytest.raises(TemplateError, match="seconds"):
        Template(source).render({})


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 300000000 }}",
        "{{ 30000000 * [0] }}",
        "{{ 9 ** 9999999 }}",
        "{{ 1 | round(-9999999) }}",
        "{{ 'a' | center(300000000) }}",
        "{{ 'a'.ljust(300000000) }}",
        "{{ 'a\nb' | indent(300000000) }}",
        "{{ [[1]] | tojson(indent=300000000) }}",
        "{{ '%300000000s' % 'a' }}",
        "{{ '%*s' | format(300000000, 'a') }}",
        "{{ '%(a(b))300000000s' % {'a(b)': 1} }}",
        "{{ '%300000000d' is odd }}",
        "{{ '{:300000000}'.format('a') }}",
        "{{ '{:{}}'.format('a', 300000000) }}",
        "{{ ('a' * 20000).replace('a', 'a' * 20000) }}",
        "{{ ('a' * 20000) | replace(old='a', new='a' * 20000) }}",
        "{{ ('a' * 20000).join('a' * 20000) }}",
        "{{ ('a' * 20000) | map('upper') | join('a' * 20000) }}",
        "{% set a = 'a' * 999999 %}{% for i in range(999) %}{{ a }}{% endfor %}",
        "{% set a = 'a' * 999999 %}{% set b %}{% for i in range(50) %}{{ a }}{% endfor %}{% endset %}{{ b | list }}",
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
        repeated("{% set ns.a = ns.a + ns.a %}"),
        repeated("{% set ns.a = ns.a ~ ns.a %}"),
        repeated("{% set ns.a = [ns.a, ns.a] %}"),
        repeated("{% set ns.a = ns.a * ns.a %}", "3"),
        repeated("{% set ns.a = namespace(rest=ns.a, text='a' * 999999 ~ i) %}"),
    ],
)
def test_memory_is_bounded(source):
    tracemalloc.start()
    try:
        with pytest.raises(TemplateError, match="too much"):
            Template(source).render({})
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% generation %}a{{ 1 + 1 }}{% endgeneration %}",
        "{% for a, b in [(1, 2), (3, 4)] if a %}{{ loop.revindex }}{{ b is even }}{% break %}{% endfor %}",
        "{% for a in [[1, [2]], 3] recursive %}{{ loop(a) if a is iterable else a }}{% else %}-{% endfor %}",
        "{% set a | upper | trim %} b {% endset %}{% filter title %}{{ a }}c d{% endfilter %}{{ missing }}",
        "{% for a in 'ab' %}{{ '{} {x:>3}'.format(a, x=1) }}{{ '%s%%' % a }}{{ a.replace('a', '{') }}{% endfor %}",
        "{{ {'b': '<é>', 'a': [1]} | tojson(indent=2) }}{{ dict(a=1) }}{{ '<' + 'a' | safe }}{{ 'abc'[::-1] }}",
        "{{ [1, 2] | map('string') | join('-') }}{{ 'a\nb' | indent(2) }}{{ 2 ** 8 }}{{ strftime_now('%Y') }}",
        "  {% if true %}\n  a\n  {% endif %}\n",
    ],
)
def test_metering_changes_no_output(source):
    from transformers.utils.chat_template_utils import render_jinja_template

    (expected,), _ = render_jinja_template([[]], chat_template=source)
    assert Template(source).render({}) == expected


def test_long_conversations_fit():
    messages = ["a" * 5000] * 2000
    assert len(Template("{% for m in messages %}{{ m | trim + '.' }}{% endfor %}").render({"messages": messages})) > 1e7
