"""The sandbox's quick answers, against stock Jinja and `json`."""

import json
import random
import re

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prep.chat.jinja import compile_template

EXPRESSIONS = """
    s.__class__ s.upper() s.format(d) s['format'](d) s.format_map(d) ns.form(d) s.split('.',maxsplit=1)
    d.k d._x d['_x'] d.missing d.missing.more d['missing'] d.items() d['items'] d.get('k') d.get.__self__
    d.pop('k') d['pop'] d['clear']() d.update(k=2) d.setdefault('n') d.__class__ d['__class__'] l.append(3)
    ns.k ns._x ns.missing ns._Namespace__attrs namespace(d).k loop.previtem loop.length loop._iterator
    m(1) m(a=2) m(1,2) m._func
"""


@pytest.mark.parametrize("expression", EXPRESSIONS.split())
def test_the_sandbox_allows_and_refuses_what_jinjas_does(expression):
    source = (
        "{% macro m(a) %}{{ a }}{% endmacro %}{% set ns = namespace(k=1, _x=2, form=s.format) %}"
        f"{{% for _ in l[:2] %}}{{{{ {expression} }}}}{{% endfor %}}{{{{ d }}}}{{{{ l }}}}"
    )

    def outcome(render):
        try:
            return render(
                {"s": "{0.__class__}{0[k]}", "d": {"k": 1, "_x": 2, "items": 3, "pop": 4}, "l": [1, 2]}
            )
        except Exception as error:
            return re.sub("0x[0-9a-f]+", "", repr(error))

    stock = ImmutableSandboxedEnvironment().from_string(source).render
    assert outcome(compile_template(source)[0]) == outcome(stock)


def test_tojson_writes_what_json_does():
    rng, render = random.Random(0), compile_template("{{ value | tojson(**options) }}")[0]
    leaves = [
        None,
        True,
        10**30,
        1e22,
        1e-7,
        -0.0,
        float("nan"),
        'é\n"\\\x7f😀',
        "\ud800",
        '{"a": [1]}',
        [],
        {},
    ]

    def value(depth):
        items = [value(depth - 1) for _ in range(rng.randrange(3) if depth else 0)]
        return rng.choice([rng.choice(leaves), items, dict(zip(["é", ": ,"], items, strict=False))])

    for _ in range(500):
        options = {
            "ensure_ascii": rng.random() < 0.5,
            "indent": rng.choice([None, 0, 1, 2, 4, "\t"]),
            "separators": rng.choice([None, None, [",", ":"]]),
            "sort_keys": rng.random() < 0.5,
        }
        given = value(3)
        assert render({"value": given, "options": options}) == json.dumps(given, **options)
