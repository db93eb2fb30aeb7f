"""Parses the condition of `dataset.where`, with Python's parser. The condition is never executed."""

import ast
from dataclasses import dataclass
from typing import Any, Literal

from prep.core.errors import InputError, SettingsError, nearest
from prep.core.secrets import redact
from prep.core.untrusted import printable, some

Kind = Literal["number", "string", "boolean", "any"]
Constant = float | str | bool

_COMPARISONS: dict[type[ast.cmpop], tuple[str, str]] = {
    ast.Eq: ("equal", "equal"),
    ast.NotEq: ("not_equal", "not_equal"),
    ast.Lt: ("less", "greater"),
    ast.LtE: ("less_equal", "greater_equal"),
    ast.Gt: ("greater", "less"),
    ast.GtE: ("greater_equal", "less_equal"),
}
"""For each operator, the Arrow function, and the one to use when the sides are swapped."""
_WORDS = {"true": True, "false": False, "null": None}
_NESTING = 64
_EXAMPLE = "write a condition such as \"score >= 3 and meta.lang in ['en', 'de']\""


@dataclass(frozen=True)
class Test:
    field: str
    kind: Kind
    function: str
    values: tuple[Constant, ...] = ()


@dataclass(frozen=True)
class Logic:
    function: Literal["and_kleene", "or_kleene", "invert"]
    parts: tuple["Logic | Test", ...]


@dataclass(frozen=True)
class Where:
    root: Logic | Test
    fields: dict[str, Kind]
    """The kind of value that each dotted field is compared with, and so must hold."""
    file: str = ""
    """The file being read, for error messages."""
    key: str = "dataset.where"

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.key} cannot be applied to {printable(redact(self.file))}: {cause}.")

    def require(self, known: list[str]) -> None:
        """Raise unless all columns of the condition are among these."""
        for field in self.fields:
            if field not in known:
                error = self.error(
                    f"there is no column '{printable(field)}' among {some(known, 20) or 'none'}"
                )
                raise InputError(f"{error}{printable(nearest(field, known))}")

    def mistyped(self, field: str, found: str) -> InputError:
        return self.error(
            f"'{printable(field)}' holds {printable(found)}, but is compared with a {self.fields[field]}"
        )


def parse_where(source: str) -> Where:
    try:
        root = _condition(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise SettingsError(f"it does not parse; {_EXAMPLE}, with == for equality") from None
    fields: dict[str, Kind] = {}
    pending = [root]
    while pending:
        if isinstance(node := pending.pop(), Logic):
            pending += node.parts
        elif (known := fields.get(node.field, "any")) == "any":
            fields[node.field] = node.kind
        elif node.kind not in (known, "any"):
            raise SettingsError(f"'{printable(node.field)}' is compared with a {known} and a {node.kind}")
    return Where(root, fields)


def _condition(node: ast.expr, depth: int = 0) -> Logic | Test:
    if depth > _NESTING:
        raise SettingsError(f"`and`, `or` and `not` are nested more than {_NESTING} deep")
    match node:
        case ast.BoolOp(op, values):
            parts = tuple(_condition(value, depth + 1) for value in values)
            return Logic("and_kleene" if isinstance(op, ast.And) else "or_kleene", parts)
        case ast.UnaryOp(ast.Not(), operand):
            return Logic("invert", (_condition(operand, depth + 1),))
        case ast.Compare(left, ops, rest):
            return Logic("and_kleene", tuple(map(_comparison, [left, *rest], ops, rest)))
    if field := _field(node):
        return Test(field, "boolean", "equal", (True,))
    raise _refused(node)


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> Logic | Test:
    field, swapped = _field(left), False
    if field is None and type(op) in _COMPARISONS:
        field, right, swapped = _field(right), left, True
    if field is None:
        raise _refused(ast.Compare(left, [op], [right]))
    if isinstance(op, ast.In | ast.NotIn):
        if not isinstance(right, ast.List | ast.Tuple | ast.Set) or not right.elts:
            raise SettingsError("`in` takes a list of values, as in lang in ['en', 'de']")
        values = tuple(map(_constant, right.elts))
        if None in values or len(set(map(_kind, values))) > 1:
            raise SettingsError("the values of a list must be of one type, and not null")
        test = Test(field, _kind(values[0]), "is_in", values)
    elif (value := _constant(right)) is None and isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
        test = Test(field, "any", "is_null")
    elif value is not None and type(op) in _COMPARISONS:
        return Test(field, _kind(value), _COMPARISONS[type(op)][swapped], (value,))
    else:
        raise SettingsError("test for null with `is null` or `is not null`, and for a value with ==")
    return Logic("invert", (test,)) if isinstance(op, ast.NotIn | ast.IsNot | ast.NotEq) else test


def _field(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name) if name not in _WORDS:
            return name
        case ast.Attribute(value, name) if parent := _field(value):
            return f"{parent}.{name}"
        case ast.Call(ast.Name("column"), [ast.Constant(str(name))], []):
            return _utf8(name)
    return None


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Name(name) if name in _WORDS:
            return _WORDS[name]
        case ast.Name(name):
            raise SettingsError(f"a column is compared with a value; if {name} is one, write '{name}'")
        case ast.Constant(""):
            raise SettingsError("an empty string counts as null; write `is null` or `is not null`")
        case ast.Constant(str(text)):
            return _utf8(text)
        case ast.Constant(value) if value is None or isinstance(value, bool):
            return value
        case ast.Constant(value) if isinstance(value, int | float):
            if isinstance(value, int) and value >= 2**53:
                raise SettingsError("whole numbers are compared exactly only below 2**53")
            return float(value)
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _constant(operand), float):
            return -number
    raise _refused(node)


def _utf8(text: str) -> str:
    if any("\ud800" <= char <= "\udfff" for char in text):
        raise SettingsError(f"'{printable(text)}' holds a surrogate; write the character itself")
    return text


def _kind(value: Constant) -> Kind:
    return "boolean" if isinstance(value, bool) else "string" if isinstance(value, str) else "number"


def _refused(node: ast.expr) -> SettingsError:
    return SettingsError(f"`{printable(ast.unparse(node))}` is not allowed; {_EXAMPLE}")
