"""Gives all kept files one schema, although JSON and the files of a source may differ in their columns."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from prep.text.arrow import column_at, with_texts
from prep.text.prose import normalise_name
from prep.text.records import without_nulls
from prep.text.source import AS_TEXT_KEY, CHAT_COLUMN_KEY, TEXT_COLUMN_KEY

_FEATURES_KEY = b"huggingface"
"""Where `datasets` keeps the names of class labels, and which columns are images."""
_PLAIN = ["text", "path"]
_SAME_VALUES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


@dataclass(frozen=True)
class KeptColumns:
    schema: pa.Schema
    """All columns in the order of first appearance, with the metadata that the files get."""
    text: str
    chats: bool
    as_text: list[str]
    """The columns whose types conflict."""
    renamed: list[str]
    """The new names of columns that had the name of an earlier one."""

    def conformed(self, table: pa.Table, text: str) -> pa.Table:
        """Add the missing columns as nulls, widen types, and write values of a conflicting type as text."""
        if table.schema.equals(self.schema) and text == self.text:
            return table
        names = _names(table.column_names, text, self.text, self.chats)
        columns = {
            n: each.combine_chunks() for n, each in zip(names, table.columns, strict=True) if n is not None
        }
        arrays = _conformed_fields(columns, self.schema, len(table))
        fields = [field.with_type(array.type) for field, array in zip(self.schema, arrays, strict=True)]
        made = pa.Table.from_arrays(arrays, schema=pa.schema(fields))
        if self.chats or text == self.text:
            return made
        return with_texts(made, self.text, column_at(table, text).cast(pa.large_string()).combine_chunks())


def source_metadata(schema: pa.Schema, text: str) -> dict[bytes, bytes]:
    """Return what `kept_columns` needs to find in the metadata of a source's schema."""
    own = schema.metadata or {}
    return {key: own[key] for key in (_FEATURES_KEY, AS_TEXT_KEY) if key in own} | {
        TEXT_COLUMN_KEY: text.encode()
    }


def kept_columns(schemas: Sequence[pa.Schema], chats: bool) -> KeptColumns:
    """Join the schemas of a source's rows. Each has its `source_metadata`."""
    if not schemas:
        return KeptColumns(pa.schema({"text": pa.string()}), "text", chats, [], [])
    texts = [each.metadata[TEXT_COLUMN_KEY].decode() for each in schemas]
    # Plain text has no name for its column, and takes that of the other files.
    text = next((name for name, each in zip(texts, schemas, strict=True) if each.names != _PLAIN), "text")
    groups, renamed = list[pa.Schema](), dict[str, None]()
    for schema, own in sorted(zip(schemas, texts, strict=True), key=lambda each: each[0].names == _PLAIN):
        names = _names(schema.names, own, text, chats)
        groups.append(pa.schema(f.with_name(n) for f, n in zip(schema, names, strict=True) if n is not None))
        renamed |= dict.fromkeys(name for name in _unique(schema.names) if name not in schema.names)
    as_text = [name for each in schemas for name in json.loads(each.metadata.get(AS_TEXT_KEY, "[]"))]
    metadata = {CHAT_COLUMN_KEY if chats else TEXT_COLUMN_KEY: text.encode()}
    features = [each.metadata.get(_FEATURES_KEY) for each in schemas]
    if len(distinct := list(dict.fromkeys(groups))) > 1:
        distinct = [pa.schema(_common_fields(distinct, "", as_text))]
    elif features[0] and len(set(features)) == 1:
        metadata[_FEATURES_KEY] = features[0]
    return KeptColumns(
        distinct[0].with_metadata(metadata), text, chats, list(dict.fromkeys(as_text)), list(renamed)
    )


def _names(names: Sequence[str], own: str, text: str, chats: bool) -> list[str | None]:
    """Return each column's name in the kept files. It is None for a text that goes into another column."""
    unique = _unique(names)
    if chats:
        respelled = normalise_name(own) == normalise_name(text) and text not in names
        return [text if name == own and respelled else name for name in unique]
    return [None if name == own != text else name for name in unique]


def _unique(names: Sequence[str]) -> list[str]:
    """Number the columns that repeat a name, since pandas and `datasets` cannot load those."""
    taken, seen, unique = set(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        while seen[name] > 1 and f"{name}_{seen[name]}" in taken:
            seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return unique


def _common_fields(groups: Iterable[Iterable[pa.Field]], prefix: str, conflicts: list[str]) -> list[pa.Field]:
    types: dict[str, list[pa.DataType]] = {}
    for field in (field for group in groups for field in group):
        types.setdefault(field.name, []).append(field.type)
    return [pa.field(name, _common_type(kinds, prefix + name, conflicts)) for name, kinds in types.items()]


def _common_type(kinds: Sequence[pa.DataType], name: str, conflicts: list[str]) -> pa.DataType:
    kinds = [kind for kind in kinds if not pa.types.is_null(kind)] or [pa.null()]
    if all(map(pa.types.is_struct, kinds)):
        return pa.struct(_common_fields(kinds, f"{name}.", conflicts))
    if len(distinct := list(dict.fromkeys(kinds))) == 1:
        return distinct[0]
    distinct = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in distinct]
    distinct = [_SAME_VALUES.get(kind, kind) for kind in distinct]
    if pa.uint64() in distinct and any(map(pa.types.is_signed_integer, distinct)):
        distinct = [
            pa.decimal128(20) if pa.types.is_integer(kind) else kind for kind in distinct
        ]  # holds both
    try:
        schemas = [pa.schema({name: kind}) for kind in distinct]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        conflicts.append(name)
        return pa.string()


def _conformed_fields(arrays: dict[str, pa.Array], fields: Iterable[pa.Field], rows: int) -> list[pa.Array]:
    return [
        _conformed(arrays[field.name], field.type) if field.name in arrays else pa.nulls(rows, field.type)
        for field in fields
    ]


def _conformed(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if pa.types.is_struct(kind):
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        return pa.StructArray.from_arrays(
            _conformed_fields(children, kind, len(array)), kind.names, mask=array.is_null()
        )
    if kind == pa.string():
        return pa.array(map(_as_text, array.to_pylist()), kind)
    with suppress(pa.ArrowException):
        return array.cast(kind)
    return array  # a value would change, so these rows keep their type and get a file of their own


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict | list | int | float):
        return json.dumps(without_nulls(value), ensure_ascii=False, default=str)
    return str(value)
