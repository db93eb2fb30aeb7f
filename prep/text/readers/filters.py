"""Applies `dataset.where`. Each format's values are converted to Arrow columns, which one function evaluates."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prep.text.arrow import column_at
from prep.text.batch import Batch
from prep.text.where import Logic, Test, Where

TYPES = {"number": pa.float64(), "string": pa.large_string(), "boolean": pa.bool_(), "any": pa.bool_()}
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
_PYTHON = {"number": float, "string": str, "boolean": bool}
_PARSERS: dict[str, Callable[[str], Any]] = {
    "number": float,
    "boolean": lambda cell: {"true": True, "false": False}[cell.strip().lower()],
}


def filtered(
    batch: Batch, where: Where, columns: Mapping[str, pa.Array], unread: Iterable[int] = ()
) -> Batch:
    """Mark the rows that fail the condition as filtered, and drop their faults.

    The `unread` rows could not be parsed, so they are kept and remain faults.
    """
    columns = {name: _empty_as_null(column) for name, column in columns.items()}
    drop = pc.invert(_evaluate(where.root, columns).fill_null(False)).to_numpy(zero_copy_only=False)
    drop[list(unread)] = False
    mask = pa.array(drop, pa.bool_())
    texts = pc.if_else(mask, pa.scalar(None, pa.large_string()), batch.texts)
    faults = tuple(fault for fault in batch.faults if not drop[fault.row])
    return replace(batch, texts=texts, faults=faults, filtered=mask)


def _empty_as_null(column: pa.Array) -> pa.Array:
    """Turn empty strings and NaN into null, since CSV and JSON cannot tell them from null."""
    if column.type == pa.large_string():
        return pc.if_else(pc.equal(column, ""), None, column)
    return pc.if_else(pc.is_nan(column), None, column) if column.type == pa.float64() else column


def _evaluate(node: Logic | Test, columns: Mapping[str, pa.Array]) -> pa.Array:
    if isinstance(node, Logic):
        parts = [_evaluate(part, columns) for part in node.parts]
        function = getattr(pc, node.function)
        return function(*parts) if node.function == "invert" else functools.reduce(function, parts)
    column = columns[node.field]
    if node.function == "is_null":
        return column.is_null()
    if node.function == "is_in":
        return pc.if_else(column.is_null(), None, pc.is_in(column, pa.array(node.values, column.type)))
    return getattr(pc, node.function)(column, pa.scalar(node.values[0], column.type))


def table_columns(where: Where, table: pa.Table) -> dict[str, pa.Array]:
    """Return the condition's columns from an Arrow table."""
    try:
        return {field: _typed(where, field, column_at(table, field)) for field in where.fields}
    except KeyError:
        raise where.error("one of its columns has the name of another") from None


def _typed(where: Where, field: str, column: pa.ChunkedArray) -> pa.Array:
    wanted, types = where.fields[field], pa.types
    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if kind in (pa.string(), pa.large_string(), pa.string_view()) or types.is_date(kind):
        found = "string"
    elif kind in BINARY_TYPES and wanted == "string":
        found, column = "string", column.cast(pa.large_binary())
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        found = "number"
    else:
        found = "boolean" if types.is_boolean(kind) else wanted if types.is_null(kind) else "any"
    if wanted not in (found, "any"):
        raise where.mistyped(field, f"{kind} values")
    if found == "any":
        return pc.if_else(column.is_null(), None, True).combine_chunks()
    # Converted through its digits, so that a float32 0.7 equals the 0.7 in the condition.
    if kind == pa.float32() or types.is_decimal(kind):
        column = column.cast(pa.string())
    return column.cast(TYPES[found], safe=False).combine_chunks()


def record_columns(where: Where, records: Sequence[Any]) -> dict[str, pa.Array]:
    """Return the condition's columns from parsed JSON rows, whose numbers are floats. A missing key is null."""
    return {
        field: _column(where, field, (_lookup(each, field) for each in records)) for field in where.fields
    }


def _lookup(record: Any, field: str) -> Any:
    if not isinstance(record, dict):
        return None
    name, dot, rest = field.partition(".")
    return record.get(field) if field in record or not dot else _lookup(record.get(name), rest)


def cell_columns(where: Where, table: pa.Table) -> dict[str, pa.Array]:
    """Return the condition's columns from CSV cells, parsed as the type that they are compared with."""

    def parsed(field: str) -> Iterator[Any]:
        kind = where.fields[field]
        for cell in table.column(table.column_names.index(field)).to_pylist():
            try:
                yield _PARSERS[kind](cell) if cell and kind in _PARSERS else cell
            except (ValueError, KeyError):
                raise where.mistyped(field, repr(cell[:40])) from None

    return {field: _column(where, field, parsed(field)) for field in where.fields}


def _column(where: Where, field: str, given: Iterable[Any]) -> pa.Array:
    kind, values = where.fields[field], [None if value == "" or value != value else value for value in given]
    if kind == "any":
        return pa.array([None if value is None else True for value in values], TYPES[kind])
    for value in values:
        if value is not None and type(value) is not _PYTHON[kind]:
            raise where.mistyped(field, repr(value)[:40])
    if kind == "string":
        values = [value and value.encode(errors="replace") for value in values]
    return pa.array(values, TYPES[kind])
