"""Reads JSON Lines and JSON arrays. Arrow parses the frames that are well formed, and Python the others.

Below the reader stand three of its steps: rewriting an array as lines, taking very long strings out of a frame,
and converting whole rows to Arrow columns.
"""

import codecs
import io
import itertools
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj

from prep.core.untrusted import printable, some
from prep.text import arrow
from prep.text.batch import Batch, FileUnit, ReadOptions, UnreadableData
from prep.text.columns import NESTING, NULL, RECORDS, STRING, Column, choose
from prep.text.prefetch import HEAD
from prep.text.prose import normalise_name
from prep.text.readers import filters, framing
from prep.text.readers.framing import BadRow, ByteCounter, Content
from prep.text.records import READ_COLUMNS, SURROGATE, as_record, holds_turns, is_chat_name
from prep.text.source import AS_TEXT_KEY
from prep.text.where import Where

Key = tuple[str, ...]
"""The names that lead from a row to its text."""
Objects = Sequence[dict[str, Any] | None]

LONG_FRAME = 16 << 20
LONG_STRING = 1 << 20
"""A longer string is taken out, and is decoded in steps of about this size."""

# The closing quote is optional, so that a line that is cut off is still scanned only once.
_STRING = re.compile(rb'"((?:[^"\\\n]++|\\.)*+)("?)')
# The start of an escape other than a low surrogate, or of a character that is in no escape.
_CUT = re.compile(rb"(?<!\\)\\(?!u[dD][c-fC-F])|(?<=[^\\]{6})[^\x80-\xbf]")
_SAMPLE = 100
_FEW_ROWS = 64
"""Python parses so many before Arrow's parser has started."""
_MAX_SPARSE_KEYS = 256
_TEMPLATE_INPUTS = ("tools", "functions", "chat_template_kwargs")
_FIXED_FORM = ("tool_calls", "function", "function_call", "metadata")
_KINDS = {
    str: STRING,
    type(None): NULL,
    float: "a number",
    bool: "a boolean",
    list: "a list",
    dict: "an object",
}
_parse = json.JSONDecoder(parse_int=float).decode  # int() refuses very long numbers
_parse_keeping_integers = json.JSONDecoder(parse_int=lambda n: int(n) if len(n) < 4000 else n).decode


def json_units(content: Content, options: ReadOptions) -> list[FileUnit]:
    layout = _layout(content.head)

    def cut(blocks: Iterable[bytes], size: int | None = None) -> Iterator[bytes]:
        lines = blocks if layout == "lines" else _as_lines(blocks, array=layout == "array")
        return framing.frames(lines, framing.last_line, size)

    sample = _sample(cut(content.text(ByteCounter(), HEAD), HEAD))
    key = _key(sample, options)
    if layout == "lines":
        return framing.line_units(content, partial(_decode, key, options, True))
    return [framing.serial_unit(content, cut, partial(_decode, key, options, False))]


def _layout(head: bytes) -> str:
    """Detect from the content whether a file is `lines`, an `array`, or indented `objects` in a row."""
    first, *rest = [line for line in head.lstrip().split(b"\n", 20) if line.strip()][:3] or [b""]
    if first.startswith(b"["):
        return "lines" if rest and _is_json(first) else "array"
    indented = rest and first.startswith(b"{") and not _is_json(first) and rest[0].lstrip().startswith(b'"')
    return "objects" if indented else "lines"


def _is_json(line: bytes) -> bool:
    try:
        _record(line)
    except (BadRow, UnicodeDecodeError):
        return False
    return True


def _record(line: bytes, parse: Callable[[str], Any] = _parse) -> Any:
    try:
        return parse(line.removeprefix(codecs.BOM_UTF8).decode())  # `cat` leaves BOMs inside a file
    except json.JSONDecodeError as error:
        raise BadRow(
            f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}); "
            "repair or remove it"
        ) from None
    except RecursionError:
        raise BadRow("its JSON is nested too deeply; flatten or remove it") from None


def _sample(frames: Iterator[bytes]) -> list[Any]:
    """Return the first records that parse. Bad rows are reported later, when they are read."""
    records: list[Any] = []
    with suppress(UnreadableData):
        for frame in map(_without_long_strings, itertools.islice(frames, 16)):
            for line in frame.split(b"\n"):
                with suppress(BadRow, UnicodeDecodeError):
                    records.append(_record(line))
                if len(records) == _SAMPLE:
                    return records
    return records


def _without_long_strings(frame: bytes) -> bytes:
    with suppress(ValueError):
        if short := _shorten(frame):
            short.check(set(short.strings))
            return short.data
    return frame


def _kind(value: Any) -> str:
    return (
        RECORDS if isinstance(value, list) and value and isinstance(value[0], dict) else _KINDS[type(value)]
    )


def _key(records: list[Any], options: ReadOptions) -> Key | None:
    """Return the key of the text, or None where the rows are bare strings."""
    wanted = options.column
    objects = [record for record in records if isinstance(record, dict)]
    if not objects:
        if options.where and records:
            options.where.require([])
        return None if wanted is None and any(isinstance(r, str) for r in records) else (wanted or "text",)
    kinds: dict[Key, str] = {}
    items: dict[Key, dict[str, Any]] = {}
    for record in objects:
        for key, value in _fields(record):
            if kinds.get(key, NULL) == NULL or isinstance(value, str):
                kinds[key] = _kind(value)
            if _kind(value) == RECORDS:
                kinds[key] = STRING if kinds[key] == STRING else RECORDS
                items[key] = items.get(key, {}) | value[0]
    keys = sorted(kinds, key=len)
    columns = [
        Column(".".join(key), kinds[key], key if len(key) > 1 else (), (*items.get(key, ()),)) for key in keys
    ]
    return keys[choose(columns, options)]


def _fields(record: dict[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in record.items():
        yield (*above, name), value
        if isinstance(value, dict) and len(above) < NESTING:
            yield from _fields(value, (*above, name))


def _lookup(key: Key, value: Any) -> Any:
    """Return the value at a key. A null on the way makes the row empty, and a missing key makes it bad."""
    for depth, step in enumerate(key):
        if depth and value is None:
            break
        if not isinstance(value, dict):
            what = f"its '{printable('.'.join(key[:depth]))}'" if depth else "it"
            kind = _KINDS.get(type(value), "a number")
            raise BadRow(f"{what} is {kind}, not a JSON object; write one object a row")
        names = (
            [step]
            if step in value
            else [name for name in value if normalise_name(name) == normalise_name(step)]
        )
        if len(names) != 1:
            keys = some((".".join((*key[:depth], name)) for name in value), 20) or "none"
            raise BadRow(
                f"it has no key '{printable('.'.join(key))}' (it has {keys}); add it, or set dataset.column"
            )
        value = value[names[0]]
    return value


def _text(key: Key | None, line: bytes) -> str | None:
    value = _lookup(key or (), _record(line))
    if value is None:
        return None
    if not isinstance(value, str):
        raise BadRow(f"its text is {_KINDS[type(value)]}, not a string; quote it, or set dataset.column")
    return value if value.isascii() else SURROGATE.sub("\ufffd", value)


def _whole_row(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):  # Python takes more, such as NaN, and its messages are ours
        return _record(line, _parse_keeping_integers)


def _chat(path: Key, options: ReadOptions, line: bytes) -> str | None:
    if not isinstance(row := _whole_row(line), dict):
        raise BadRow(f"it is {_KINDS[type(_record(line))]}, not a JSON object; write one object a row")
    record = as_record(".".join(path), row, options.column is not None, options.ignore)
    if record is None and (options.column or READ_COLUMNS.isdisjoint(map(normalise_name, row))):
        _lookup(path, row)  # an empty row has the key, and a bad one lacks it
    return record


def _decode(key: Key | None, options: ReadOptions, numbered: bool, data: bytes, source_bytes: int) -> Batch:
    if options.chats and options.all_columns:
        plain = replace(options, on_choice=ReadOptions.on_choice, on_strings=ReadOptions.on_strings)
        return framing.in_process_pool(
            partial(_decode_whole, key, plain, numbered, data, source_bytes), len(data)
        )
    if short := _shorten(data):
        batch = _decode_whole(key, options, numbered, short.data, source_bytes)
        in_other_columns = options.all_columns and short.strings.keys() - set(batch.texts.to_pylist())
        is_exact = _only_said(short, batch) if batch.records else not in_other_columns
        if is_exact and not _needs_long_strings(short, batch, options.where):
            with suppress(ValueError):
                texts, columns = short.restore(batch.texts, batch.records), batch.columns
                columns = None if columns is None else arrow.with_texts(columns, batch.text_column, texts)
                return replace(batch, texts=texts, columns=columns)
    return _decode_whole(key, options, numbered, data, source_bytes)


def _decode_whole(
    key: Key | None, options: ReadOptions, numbered: bool, data: bytes, source_bytes: int
) -> Batch:
    lines = pc.ascii_trim(
        arrow.strings(data, framing.bounds(data, framing.positions(data, b"\n"))), framing.SPACE
    )
    at = arrow.non_empty(lines)
    rows = lines if len(at) == len(lines) else lines.take(arrow.as_arrow(at))
    count, at_lines = (len(lines), at) if numbered else (0, None)
    texts = None
    if key and len(rows) and not options.chats:
        is_small = len(rows) <= _FEW_ROWS and len(data) <= HEAD and not options.where
        texts = _texts_by_python(key, rows) if is_small else None
        texts = _texts_by_arrow(key, data, rows) if texts is None else texts
    if texts is not None:
        batch = Batch(texts, source_bytes, (), count)
    else:
        read = partial(_chat, key, options) if key and options.chats else partial(_text, key)
        values, faults = framing.row_by_row(framing.row_bytes(rows), read, at_lines)
        batch = Batch(arrow.string_array(values), source_bytes, faults, count)
        if key and options.chats:
            batch = replace(batch, records=True, row_lines=at.tolist() if numbered else None)
    if options.all_columns:
        batch = _with_columns(batch, key, rows)
    if not (where := options.where):
        return batch
    if texts is not None and (columns := _columns_by_arrow(where, data)):
        return filters.filtered(batch, where, columns)
    records, _ = framing.row_by_row(framing.row_bytes(rows), _record)
    unread = [fault.row for fault in batch.faults if not isinstance(records[fault.row], dict)]
    return filters.filtered(batch, where, filters.record_columns(where, records), unread)


def _with_columns(batch: Batch, key: Key | None, rows: pa.LargeStringArray) -> Batch:
    if key is None:  # the rows are bare strings
        return replace(batch, columns=pa.table({"text": batch.texts}))
    # Arrow, which may have parsed the text, accepts more than Python does.
    objects, faults = framing.row_by_row(framing.row_bytes(rows), _whole_row)
    batch = batch.with_faults(faults)
    for fault in batch.faults:
        objects[fault.row] = None
    return replace(batch, columns=_table(objects, key, batch.records), text_column=".".join(key))


def _texts_by_python(key: Key, rows: pa.LargeStringArray) -> pa.LargeStringArray | None:
    """Parse the texts one by one. Return None if there is a bad row, which Arrow may yet accept."""
    values, faults = framing.row_by_row(framing.row_bytes(rows), partial(_text, key))
    return None if faults else arrow.string_array(values)


def _texts_by_arrow(key: Key, data: bytes, rows: pa.LargeStringArray) -> pa.LargeStringArray | None:
    """Parse the texts with Arrow. Return None if the result could differ from Python's."""
    # Arrow ignores line breaks. With braces at both ends of every line and equal counts, a row is a line.
    if not pc.all(pc.and_(pc.starts_with(rows, "{"), pc.ends_with(rows, "}"))).as_py():
        return None
    if not arrow.is_valid(rows) or (table := _read(data, {key: pa.large_string()})) is None:
        return None
    texts = arrow.one_chunk(arrow.column_at(table, ".".join(key)))
    if len(texts) != len(rows) or not arrow.is_valid(texts):  # a lone low surrogate is let through
        return None
    if texts.null_count:  # null and missing look alike
        nulls, faults = framing.row_by_row(
            framing.row_bytes(rows.filter(texts.is_null())), partial(_text, key)
        )
        if faults or nulls.count(None) < len(nulls):
            return None
    return texts


def _columns_by_arrow(where: Where, data: bytes) -> dict[str, pa.Array] | None:
    """Parse the condition's columns with Arrow. Return None if a value is missing or of another type."""
    types = {tuple(field.split(".")): filters.TYPES[kind] for field, kind in where.fields.items()}
    if "any" not in where.fields.values() and (table := _read(data, types)) is not None:
        with suppress(pa.ArrowException):
            columns = filters.table_columns(where, table)
            return None if any(column.null_count for column in columns.values()) else columns
    return None


def _read(data: bytes, types: dict[Key, pa.DataType]) -> pa.Table | None:
    try:
        return pj.read_json(
            pa.BufferReader(data),
            pj.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**31 - 1)),
            pj.ParseOptions(pa.schema(_nested_type(types)), unexpected_field_behavior="ignore"),
        )
    except (pa.ArrowException, UnicodeEncodeError):
        return None


def _nested_type(types: dict[Key, pa.DataType]) -> pa.DataType:
    if () in types:
        return types[()]
    below = {key[0]: {k[1:]: kind for k, kind in types.items() if k[0] == key[0]} for key in types}
    return pa.struct({name: _nested_type(inner) for name, inner in below.items()})


def _as_lines(blocks: Iterable[bytes], array: bool) -> Iterator[bytes]:
    """Yield the blocks with LF after each row. Line breaks inside a row become CR, which is JSON white space."""
    depth, quoted, escape, opened = 0, 0, b"", 0
    for block in blocks:
        # With escaped backslashes and quotes masked, every quote opens or closes a string.
        masked = (escape + block).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        view = np.frombuffer(masked, np.uint8)[len(escape) :]
        escape = b"\\" if masked.endswith(b"\\") else b""
        folded = view | 0x20  # [ and ] become { and }
        at = np.flatnonzero(
            (folded == 0x7B) | (folded == 0x7D) | (view == 0x22) | (view == 0x2C) | (view == 10)
        )
        if not len(at):
            yield block
            continue
        marks = view[at]
        inside = (np.cumsum(marks == ord('"')) + quoted) % 2 == 1
        opens, closes = ~inside & (folded[at] == ord("{")), ~inside & (folded[at] == ord("}"))
        depths = depth + np.cumsum(opens.astype(np.int64) - closes)
        breaks = marks == ord("\n")
        broken = (breaks & inside) | (depths < 0)
        out = np.frombuffer(block, np.uint8).copy()
        out[at[breaks & (depths > 0)]] = ord("\r")
        if array:
            outermost = opens & (depths == 1)
            broken |= np.cumsum(outermost) + opened > 1
            opened += int(outermost.sum())
            commas = ~inside & (marks == ord(",")) & (depths == 1)
            out[at[outermost | commas | (closes & (depths == 0))]] = ord("\n")
        if broken.any():
            yield out[: at[broken.argmax()]].tobytes()
            raise UnreadableData(
                "the JSON has a stray quote or bracket, or a line break in a string; repair it"
            )
        yield out.tobytes()
        depth, quoted = int(depths[-1]), int(inside[-1])
    if depth or quoted:
        raise UnreadableData("the JSON is cut off, or a quote or bracket is never closed; repair the file")


@dataclass(frozen=True)
class _Shortened:
    """A frame without its long strings. Parsed whole, a string takes up to eight times its size."""

    data: bytes
    """The JSON lines, with a short name in place of each long string."""
    mark: str
    """Every name starts with this."""
    strings: dict[str, memoryview]
    """What stood between the quotes, by its name."""

    def check(self, names: set[str]) -> None:
        """Raise ValueError if one of these strings is invalid."""
        for name in names:
            for _ in _decoded(self.strings[name]):
                pass

    def restore(self, texts: pa.LargeStringArray, in_json: bool) -> pa.LargeStringArray:
        """Replace the names in parsed texts by their strings. Raise ValueError if any long string is invalid."""
        values, out, offsets = texts.to_pylist(), io.BytesIO(), [0]
        rows = [re.split(f"({self.mark}-[0-9]+)", text or "") for text in values]
        self.check(self.strings.keys() - {name for row in rows for name in row[1::2]})
        for row in rows:
            for text in row:
                pieces = _decoded(self.strings[text]) if text in self.strings else [text.encode()]
                out.writelines(map(_escaped, pieces) if in_json and text in self.strings else pieces)
            offsets.append(out.tell())
        valid = texts.is_valid().buffers()[1] if texts.null_count else None
        buffers = [valid, pa.py_buffer(np.array(offsets, np.int64)), pa.py_buffer(out.getvalue())]
        return pa.Array.from_buffers(pa.large_string(), len(values), buffers)


def _shorten(data: bytes) -> _Shortened | None:
    """Take the long strings out of a frame of JSON lines. Return None if the frame is short or has none."""
    if len(data) < LONG_FRAME:
        return None
    mark, view, end = uuid.uuid4().hex, memoryview(data), 0
    parts: list[bytes | memoryview] = []
    strings: dict[str, memoryview] = {}
    for match in _STRING.finditer(data):
        start, stop = match.span(1)
        if stop - start > LONG_STRING and match[2]:
            strings[name := f"{mark}-{len(strings)}"] = view[start:stop]
            parts += view[end:start], name.encode()
            end = stop
    return _Shortened(b"".join([*parts, view[end:]]), mark, strings) if strings else None


def _decoded(string: memoryview) -> Iterator[bytes]:
    """Yield the UTF-8 of a JSON string's content, with U+FFFD for each lone surrogate."""
    start = 0
    while start < len(string):
        cut = _CUT.search(string, start + LONG_STRING)
        end = cut.start() if cut else len(string)
        text = json.loads(f'"{str(string[start:end], "utf-8")}"')
        try:
            yield text.encode()
        except UnicodeEncodeError:
            yield SURROGATE.sub("\ufffd", text).encode()
        start = end


def _escaped(text: bytes) -> bytes:
    return msgspec.json.encode(text.decode())[1:-1]


def _only_said(short: _Shortened, batch: Batch) -> bool:
    """Tell whether each long string is prose in a plain text or chat, whose record is the same without it."""
    records = [text for text in batch.texts.to_pylist() if text and short.mark in text]
    try:
        openings = [next(_decoded(string)).lstrip() for string in short.strings.values()]
    except ValueError:
        return False
    return (
        sum(text.count(short.mark) for text in records) == len(short.strings)
        and all(list(json.loads(text)) in (["text"], ["chat"]) for text in records)
        and all(each and not each.startswith((b"[", b"{", b"Human:", b"Assistant:")) for each in openings)
    )


def _needs_long_strings(short: _Shortened, batch: Batch, where: Where | None) -> bool:
    """Tell whether a row with a long string is bad, so that the message would differ, or `where` reads one."""
    rows = [line for line in short.data.split(b"\n") if line.strip(framing.SPACE.encode())]
    shortened = {index for index, row in enumerate(rows) if short.mark.encode() in row}
    if any(fault.row in shortened for fault in batch.faults):
        return True
    try:
        columns = (
            filters.record_columns(where, [_record(rows[index]) for index in shortened]) if where else {}
        )
    except (BadRow, UnicodeDecodeError):
        return True
    return any(short.mark in str(column.to_pylist()) for column in columns.values())


def _table(rows: Objects, text: Key, chats: bool) -> pa.Table:
    """Make a column of each key, in the order of first appearance. A row that is None is null throughout.

    Arrow's own inference would turn dates into timestamps, and round integers.
    """
    try:
        return _Columns(text, chats).table(rows)
    except UnicodeEncodeError:
        return _Columns(text, chats).table(json.loads(SURROGATE.sub("\ufffd", _dumps(rows))))


@dataclass
class _Columns:
    text: Key
    chats: bool
    as_text: list[str] = field(default_factory=list)

    def table(self, rows: Objects) -> pa.Table:
        table = pa.table(self._struct_fields(rows, ()))
        return table.replace_schema_metadata(
            {AS_TEXT_KEY: json.dumps(self.as_text)} if self.as_text else None
        )

    def _struct_fields(self, objects: Objects, path: Key) -> dict[str, pa.Array]:
        names = dict.fromkeys(name for each in objects if each for name in each)
        return {
            name: self._column([each.get(name) if each else None for each in objects], (*path, name))
            for name in names
        }

    def _column(self, values: list[Any], path: Key) -> pa.Array:
        """Infer a column's type. Values that share none are kept as JSON text."""
        types, in_chat = set(map(type, values)) - {type(None)}, self._is_in_chat(path, values)
        if types == {str} and not in_chat and sum(map(len, filter(None, values))) < 1 << 28:
            return arrow.string_array(values).cast(pa.string())
        if types == {dict} and in_chat:
            return _as_json(values)
        if types == {dict} and len(path) <= NESTING:
            if path != self.text[: len(path)] and _is_mapping(values):
                self.as_text.append(".".join(path))
                return _as_json(values)
            if not (fields := self._struct_fields(values, path)):
                return pa.nulls(len(values))  # parquet has no struct without fields
            missing = pa.array([value is None for value in values], pa.bool_())
            return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=missing)
        if len(types) <= 1 or types == {int, float}:
            for wanted in (None, pa.uint64()) if types == {int} else (None,):
                with suppress(pa.ArrowException, OverflowError):
                    column = pa.array(values, wanted)
                    if "struct<>" not in str(column.type) and not _has_flag_as_float(values, column.type):
                        return (
                            _as_json(values) if in_chat and not _is_exact(column.type, path[-1]) else column
                        )
        self.as_text += [] if in_chat else [".".join(path)]
        return _as_json(values)

    def _is_in_chat(self, path: Key, values: list[Any]) -> bool:
        if not self.chats:
            return False
        name, chat = normalise_name(".".join(path)), normalise_name(".".join(self.text))
        return name == chat or name in READ_COLUMNS or is_chat_name(name) or any(map(holds_turns, values))


def _is_mapping(objects: Objects) -> bool:
    """Tell whether the keys are data, such as ids. A field for each would take the square of the rows."""
    present = [each for each in objects if each]
    keys = len({name for each in present for name in each})
    return keys > _MAX_SPARSE_KEYS and keys * len(present) > 4 * sum(map(len, present))


def _has_flag_as_float(values: Iterable[Any], kind: pa.DataType) -> bool:
    """Tell whether Arrow has read a boolean as 1.0 or 0.0, which it does beside floats in a list."""
    if "double" not in str(kind):
        return False
    if pa.types.is_list(kind):
        return _has_flag_as_float(itertools.chain.from_iterable(filter(None, values)), kind.value_type)
    if pa.types.is_struct(kind):
        objects = list(filter(None, values))
        return any(_has_flag_as_float((each.get(f.name) for each in objects), f.type) for f in kind)
    return pa.types.is_floating(kind) and bool in map(type, values)


def _is_exact(kind: pa.DataType, column: str) -> bool:
    """Tell whether a type keeps a chat as it is. A struct reorders the keys of free-form JSON, and makes 1 into 1.0."""
    if not pa.types.is_struct(kind := _item(kind)):
        return True
    return normalise_name(column) not in _TEMPLATE_INPUTS and all(map(_has_fixed_form, kind))


def _has_fixed_form(field: pa.Field) -> bool:
    kind, is_text = _item(field.type), field.name in ("content", "value")
    if not pa.types.is_struct(kind):
        return not (is_text and pa.types.is_floating(kind))
    parts = is_text and pa.types.is_list(field.type) and "type" in kind.names
    return (parts or field.name in _FIXED_FORM) and all(map(_has_fixed_form, kind))


def _item(kind: pa.DataType) -> pa.DataType:
    return _item(kind.value_type) if pa.types.is_list(kind) else kind


def _as_json(values: list[Any]) -> pa.Array:
    return pa.array([each if each is None or isinstance(each, str) else _dumps(each) for each in values])


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
