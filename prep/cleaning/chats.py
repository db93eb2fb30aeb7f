"""Tells whether a dataset holds chats, and gives a chat the text by which it is filtered and compared."""

import contextlib
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.text.arrow import string_array
from prep.text.batch import Batch, ReadOptions
from prep.text.corpus import Corpus
from prep.text.prose import MEDIA_FILE, count_words, is_media_name, normalise_name, parsed
from prep.text.readers.detect import choose_for_source
from prep.text.readers.framing import row_bytes
from prep.text.records import (
    ROLES,
    describes_turn,
    holds_turns,
    is_chat_name,
    may_be_chat,
    pair_among,
    parse_record,
    role_of,
)
from prep.text.source import SourceFile

_NOT_TEXT = {"role", "from", "type", "id", "tool_call_id", "lacks", "media", "label", "switches"}
_SHARED = {"system", "tools", "chat_template_kwargs"}
"""What different chats often have in common, at a length that would make them look alike."""
_SAID = ("chat", "request", "input", "reply", "text", "input_ids", "reasoning")
"""The fields of a record in which near duplicates may differ a little. They agree in all others but `_SHARED`."""
_BESIDE_TEXT = ("chosen", "rejected", "history")
_FILE_NAMES = ("file_name", "filename", "file", "path")
"""The columns in which a caption or a transcript names its medium."""
_SHORT_REPLY = 5
"""A reply of fewer words has no 5-gram, so near duplicates must agree in it."""
_to_json = json.JSONEncoder(default=str, check_circular=False).encode

Record = dict[str, Any]


def holds_chats(files: Sequence[SourceFile], options: ReadOptions) -> bool:
    """Tell whether to read rows as chats, which is when `sft` would. Named sources with rows must agree in that."""
    found: dict[bool, list[list[SourceFile]]] = {True: [], False: []}
    for source, group in itertools.groupby(files, lambda file: file.source):
        own = list(group)
        found[_holds_chats(own, source.options if source else options)].append(own)
    for other in found[False] if found[True] else ():
        if has_rows(other, options):
            names = found[True][-1][0].source_name, other[0].source_name
            raise InputError(
                "sources.{} holds chats, and sources.{} does not. Clean them separately.".format(*names)
            )
    return bool(found[True])


def has_rows(files: Sequence[SourceFile], options: ReadOptions) -> bool:
    with contextlib.closing(Corpus(files, replace(options, chats=True)).read(workers=1, demand=1)) as batches:
        return any(not isinstance(batch, Batch) or len(batch.texts) for batch in batches)


def _holds_chats(files: Sequence[SourceFile], options: ReadOptions) -> bool:
    options = replace(options, chats=True, where=None)
    if options.column:
        return any(_is_chat(record, True) for record in _first_records(files, options))
    if not (chat := choose_for_source(files, options)) or chat.problem or chat.column.why == "text":
        return False
    if chat.column.why == "recorded":
        return True
    text = choose_for_source(files[chat.file : chat.file + 1], replace(options, chats=False))
    if text and (
        text.column.why == "recorded" or (text.column.why, chat.column.name) == ("text", "input_ids")
    ):
        return False
    records = _first_records(files[chat.file :], options)
    named_as_chat = is_chat_name(normalise_name(chat.column.name))
    if named_as_chat and chat.column.why == "chat" and all("text" in record for record in records):
        return True  # the chats come later
    return any(_is_chat(record, named_as_chat) for record in records)


def _first_records(files: Sequence[SourceFile], options: ReadOptions) -> list[Record]:
    if not (files := [file for file in files if not file.is_plain_text]):
        return []
    with contextlib.closing(Corpus(files, options).read(workers=1, demand=1)) as batches:
        for batch in batches:
            if not (isinstance(batch, Batch) and (batch.records or not len(batch.texts))):
                break
            if rows := batch.texts.drop_null()[:100].to_pylist():
                return list(map(json.loads, rows))
    return []


def _is_chat(record: Record, may_have_any_roles: bool) -> bool:
    if not isinstance(turns := parsed(record.get("chat")), list):
        # A document may come with a question and an answer.
        is_pair = "reply" in record and "text" not in record.get("unused", ())
        return is_pair or "input_ids" in record or holds_turns(record.get("request"))
    if not may_have_any_roles:
        return holds_turns(turns)
    return any(isinstance(turn, dict) and may_be_chat("chat", turn) for turn in map(parsed, turns))


class ChatForms(NamedTuple):
    """The forms of a batch's chats by which they are filtered and compared. Those that are not needed are None."""

    texts: pa.LargeStringArray
    exact: pa.LargeStringArray | None
    near: tuple[pa.LargeStringArray, Array] | None


def chat_forms(records: pa.LargeStringArray, exact: bool, near: bool) -> ChatForms:
    chats = read_chats(records)
    return ChatForms(
        chat_texts(chats), exact_forms(chats) if exact else None, comparable(chats) if near else None
    )


def read_chats(records: pa.LargeStringArray) -> list[Record]:
    """Parse records, and give equal chats one form, whatever their layout and the ids of their turns."""
    chats = [parse_record(row or b"{}") for row in row_bytes(records)]
    for record in chats:
        record.pop("names", None)
        is_exchange = type(record.get("request")) is type(record.get("reply")) is str
        if is_exchange and record.keys().isdisjoint(("input", "context", "history")):
            sides = {"user": record.pop("request"), "assistant": record.pop("reply")}
            record["chat"] = [{"role": role, "content": text} for role, text in sides.items()]
        for name in record.keys() & {"chat", "request", "reply", "history", "rejected"}:
            if isinstance(turns := parsed(record[name]), list):
                record[name] = list(map(_plain_turn, turns))
    return chats


def _plain_turn(turn: Any) -> Any:
    given = str(turn.get("from") or turn.get("role")) if isinstance(turn, dict) else ""
    if given not in ROLES:
        return turn
    plain = {"role": given if "call" in given else ROLES[given], "content": ""}
    if len(turn) == 2 and (text := turn.get("content") or turn.get("value")):
        plain["content"] = text
        return plain
    for name in sorted(turn, key=str):
        if not (name in ("role", "from") or turn[name] in (None, "") or describes_turn(str(name))):
            plain["content" if name == "value" and not plain["content"] else name] = turn[name]
    return plain


def chat_texts(chats: Sequence[Record]) -> pa.LargeStringArray:
    """Join all texts of each chat by newlines."""
    return string_array(["\n".join(_texts(record)) if record else None for record in chats])


def exact_forms(chats: Sequence[Record]) -> pa.LargeStringArray:
    """Return a text for each chat that only its exact duplicates share."""
    return string_array([_to_json(sorted(record.items())) if record else None for record in chats])


def comparable(chats: Sequence[Record]) -> tuple[pa.LargeStringArray, Array]:
    """Return the text by which each chat's similarity is judged, and a hash of all that near duplicates must share."""
    texts, groups = list[str | None](), np.zeros(len(chats), np.uint64)
    for number, record in enumerate(chats):
        media, said = list[Any](), [record[name] for name in _SAID if name in record]
        texts.append("\n".join(_texts(said, _SHARED, media)) if record else None)
        rest = {name: value for name, value in record.items() if name not in _SHARED and name not in _SAID}
        reply = _last_reply(record.get("reply", record.get("chat")))
        if "rejected" in record:
            rest |= {"chosen": reply, "rejected": _last_reply(record["rejected"])}
        elif 0 < len(reply) < 40 and count_words(reply) < _SHORT_REPLY:
            rest["reply"] = reply.casefold().rstrip(".! \n")
        if rest or media:
            groups[number] = _hash(" ".join(json.dumps([rest, media], sort_keys=True, default=str).split()))
    return string_array(texts), groups


def text_groups(batch: Batch, options: ReadOptions) -> Array | None:
    """Hash what a trainer would see beside each plain text: its media, its history, or a pair."""
    assert batch.columns is not None
    names = list(map(normalise_name, batch.columns.column_names))
    pair = () if options.column else pair_among(names, names) or ()
    groups, unread = None, {*map(normalise_name, (*options.ignore, batch.text_column))}
    for name, column in zip(names, batch.columns.columns, strict=True):
        if name in unread:
            continue
        if name in _FILE_NAMES and column.type in (pa.string(), pa.large_string()):
            is_medium = pc.match_substring_regex(column, f"^(?:{MEDIA_FILE.pattern})$")
            if not pc.any(is_medium).as_py():
                continue
            column = pc.if_else(is_medium, column, None)
        elif not (name in (*_BESIDE_TEXT, *pair) or is_media_name(name)):
            continue
        values = column.to_pylist()
        own = np.array([0 if v in (None, "", []) else _hash(ascii((name, v))) for v in values], np.uint64)
        groups = own if groups is None else groups ^ own
    return groups


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def _last_reply(side: Any) -> str:
    return "\n".join(_texts(side[-1] if holds_turns(side) else side))


def _texts(record: Any, left_out: Collection[str] = (), media: list[Any] | None = None) -> Iterator[str]:
    """Yield the texts, less those of the fields and roles that are `left_out`. The media in turns go to `media`."""
    waiting = [record]
    while waiting:
        value = parsed(waiting.pop())
        if type(value) is str and value.isascii():
            if value:
                yield value
        elif isinstance(value, list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            if left_out and role_of(value) in left_out:
                continue
            if media is not None and is_media_name(str(value.get("type"))):
                media.append(value)
                continue
            for name, item in reversed(value.items()):
                if media is not None and is_media_name(str(name)):
                    media.append(item)
                elif name not in _NOT_TEXT:
                    waiting.append(item)
        elif value not in (None, "") and not isinstance(value, bool):
            yield str(value).encode(errors="replace").decode()
