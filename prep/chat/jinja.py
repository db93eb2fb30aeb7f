"""Compiles a chat template in Jinja's sandbox, with the filters and functions that transformers gives it."""

import datetime
import functools
import json
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinMethodType, NoneType
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
import msgspec
from jinja2.runtime import Context, LoopContext, Macro, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from prep.core.errors import SettingsError, one_line
from prep.core.untrusted import printable

_DATE = datetime.datetime(2025, 1, 1)
"""The date given to templates that print today's date, so that a rerun gives the same bytes."""
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    str: frozenset(name for name in dir(str) if not name.startswith(("_", "format"))),
    dict: frozenset(("get", "items", "keys", "values")),
    LoopContext: frozenset(("first", "last", "index", "index0", "length", "previtem", "nextitem")),
}
_DATA = frozenset((str, int, bool, list, dict, NoneType))


class _Generation(jinja2.ext.Extension):
    """Accepts `{% generation %}`. Masks do not depend on it, so it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Answers the common accesses, which are safe, at once. The sandbox's own checks take most of a render's time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(None, obj, attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_" and type(value := getattr(obj, attribute, obj)) in _DATA:
            return value
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else Undefined(None, obj, argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(obj)
        if kind is Macro:
            args = context.eval_ctx, *args
        elif not (obj is Namespace or (kind is BuiltinMethodType and type(obj.__self__) in (str, dict))):
            return super().call(context, obj, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return obj(*args, **kwargs)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Write JSON without the HTML escapes of Jinja's own filter."""
    if type(indent) is int and indent > 0 and separators is None:
        # json indents in Python, and ten times as slowly. msgspec refuses NaN and lone surrogates.
        with suppress(ValueError):
            return msgspec.json.format(_encoder(ensure_ascii, None, None, sort_keys)(value), indent=indent)
    return _encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys)(value)


@functools.lru_cache(64)
def _encoder(ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool) -> Callable[[Any], str]:
    options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.JSONEncoder(ensure_ascii=ensure_ascii, check_circular=False, **options).encode


def compile_template(source: str) -> tuple[Callable[[dict[str, Any]], str], set[str]]:
    """Return a function that renders the template from its variables, and the names of those that it reads."""
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _tojson
    sandbox.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda form: _DATE.strftime(form),
    }
    try:
        template = sandbox.from_string(source)
        names = jinja2.meta.find_undeclared_variables(sandbox.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise SettingsError(
            f"The chat template is not valid Jinja, at line {error.lineno}: {printable(one_line(error))}"
        ) from None
    shared = dict(template.globals)

    def render(variables: dict[str, Any]) -> str:
        # `Template.render` would copy the globals from a ChainMap twice, which takes as long as a short chat.
        context = sandbox.context_class(sandbox, shared | variables, None, template.blocks)
        return "".join(template.root_render_func(context))

    return render, names
