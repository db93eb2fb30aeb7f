"""Finds the chat in a row, and encodes it as one JSON record that accounts for every column.

A record has a `chat`, a `request` and a `reply`, `input_ids` or `text`, or says what it `lacks`. Beside that
stand the columns that belong to it, the `unused` ones that hold text, and a hash of each column of `media`.
`samples` shuffles by a hash of the record, so a change to its form changes that task's bytes.
"""

import functools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import xxhash

from prep.text.prose import CONTENT_FIELDS, is_medium, is_turn, name_kind, normalise_name, parsed, texts_in

CHAT_COLUMNS = ("conversations", "messages")
MASK_COLUMNS = ("labels", "loss_mask", "assistant_masks", "completion_mask")
TOKEN_COLUMNS = ("input_ids", *MASK_COLUMNS, "attention_mask", "seq_lengths", "seq_start_id", "position_ids")
REASONING_COLUMNS = ("thinking", "reasoning_content", "reasoning")
REQUESTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
REPLIES = (
    *("completion", "response", "output", "chosen", "chosen_response"),
    *("generated_solution", "solution", "answer", "target", "targets"),
)
_PAIRS = (
    *(("prompt", "completion"), ("prompt", "response"), ("instruction", "output")),
    *((request, reply) for request in REQUESTS for reply in REPLIES),
    *(("query", "answers"), ("context", "response")),
)
_AFTER_CHAT = ("chosen", "completion", "response", "output", "answer")
"""The columns that may hold the reply to a chat's last turn."""
_BESIDE_CHAT = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "label": ("kto_tag", "label"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
}
"""The fields of a record, each with the columns that may fill it."""
_BESIDE_PAIR = {"history": ("history", "chat_history"), "input": ("input",), "context": ("context",)}
PROVENANCE = {
    "correctness_math_verify": ("generations", "solution", "answer"),  # OpenR1-Math
    "generated_solution": ("expected_answer",),  # OpenMathInstruct, OpenMathReasoning
    "problem_is_valid": ("answer",),  # NuminaMath 1.5
    "gen_input_configs": (  # Magpie
        *("gen_input_configs", "gen_response_configs", "intent", "knowledge", "quality_explanation"),
    ),
    "seed_data": ("prompt",),  # Cosmopedia
    "openai_fingerprint": ("seed",),  # Magicoder
}
"""Columns that say how a public dataset's rows were made or judged, under a column that marks the dataset."""
_BESIDE = [name for names in (*_BESIDE_CHAT.values(), *_BESIDE_PAIR.values()) for name in names]
READ_COLUMNS = frozenset((*CHAT_COLUMNS, *TOKEN_COLUMNS, *REASONING_COLUMNS, *REQUESTS, *REPLIES, *_BESIDE))
CONTEXT_COLUMNS = (*_BESIDE_CHAT["system"], *_BESIDE_CHAT["tools"])
_NEVER_THE_CHAT = frozenset(_BESIDE)
_OF_CHATS = READ_COLUMNS - {*TOKEN_COLUMNS, *_BESIDE_CHAT["label"]}
_PARTNERS = {"input": "task", "target": "source"}
"""Names of labels that may hold the request when they stand beside this column."""

ROLES = {
    "human": "user", "user": "user", "system": "system", "developer": "system",
    "gpt": "assistant", "assistant": "assistant", "model": "assistant",
    "bot": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant",
    "function_call": "assistant", "tool_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool", "ipython": "tool",
    "tool_response": "tool", "function_response": "tool",
}  # fmt: skip
SWITCH = re.compile("think|reason|(?:^|_)cot(?:_|$)|^(?:date_string|model_identity|builtin_tools)$")
"""The names of the variables with which templates are set up."""
SURROGATE = re.compile("[\ud800-\udfff]")

_TURN_METADATA = {
    "id", "index", "metadata", "meta", "annotations", "timestamp", "created", "created_at", "model", "source",
    "lang", "language", "finish_reason", "usage", "logprobs", "num_tokens", "token_count", "score", "rating",
    "country", "state", "hashed_ip", "header", "redacted", "toxic", "turn_identifier", "cache_control",
    "uuid", "idx", "turn", "turn_index", "turn_number", "time", "date", "tokens", "length", "rank", "status",
    "markdown", "temperature", "top_p", "token_counter", "system_fingerprint",
}  # fmt: skip
_SPEAKER = re.compile("\n\n(Human|Assistant): ?")
_CHAT_NAME = re.compile("chat|conversation|dialog|message|turns")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SWITCH_WORDS = ("on", "off", "true", "false", "none", "low", "medium", "high")
_MEASURE = re.compile("(tokens|len|length|count|reasons?)$")
_FORMATTED = re.compile("text|prompt|formatted.*")
_FORMAT_CHARACTERS, _FORMAT_CHARACTERS_PER_TEXT = 300, 50
"""What a prompt format may add to a chat's texts. Alpaca's adds up to 210 characters."""
_NOT_SAID = ("role", "from", "type")
_BINARY_TEXT = READ_COLUMNS | {"role", "from", "text", *CONTENT_FIELDS}
_to_json = json.JSONEncoder(ensure_ascii=False, default=str, check_circular=False).encode
_Strings = dict[str, str | list[dict[str, str]]]

Cells = dict[str, Any]
"""The filled columns of a row by normalised name. Each is removed once it is accounted for."""


def is_null(value: Any) -> bool:
    """Tell whether a value is missing. pandas writes that as NaN."""
    return value is None or (type(value) is float and math.isnan(value))


def pair_among(requests: Collection[str], replies: Collection[str]) -> tuple[str, str] | None:
    """Return the first usual pair of a request's and a reply's column."""
    return next((pair for pair in _PAIRS if pair[0] in requests and pair[1] in replies), None)


def exchange_fields(fields: Collection[str]) -> tuple[str, str] | None:
    """Return the two fields of a list's item that holds both a request and its reply."""
    asked = next((name for name in ("user", "human", *REQUESTS) if name in fields), None)
    replied = next((name for name in ("assistant", "gpt", "bot", *REPLIES) if name in fields), None)
    return (asked, replied) if asked and replied else None


@functools.lru_cache(1024)
def is_chat_name(name: str) -> bool:
    return name not in _NEVER_THE_CHAT and _CHAT_NAME.search(name) is not None


def may_be_chat(name: str, fields: Collection[str]) -> bool:
    """Tell whether a list whose items have these fields may be a row's chat."""
    # Test cases have an input and an output too, so such items need a column that is named as a chat.
    return name not in _NEVER_THE_CHAT and (
        is_turn(fields) or (is_chat_name(name) and exchange_fields(fields) is not None)
    )


def holds_turns(value: Any) -> bool:
    """Tell whether a value is a list of turns, or a string that holds one. Mails have a `from` and a `content` too."""
    return isinstance(items := parsed(value), list) and any(map(role_of, items))


def role_of(item: Any) -> str | None:
    if not (isinstance(item, dict) and is_turn(item)):
        return None
    return ROLES.get(str(item.get("from") or item.get("role")).strip().lower())


@functools.lru_cache(1024)
def describes_turn(field: str) -> bool:
    """Tell whether a turn's field only describes it, and is no part of it."""
    return field in _TURN_METADATA or (field.endswith(("_id", "_at")) and name_kind(field) != "media")


def as_record(column: str, row: Mapping[str, Any], named: bool, ignore: Sequence[str] = ()) -> str | None:
    """Return a row as a JSON record, or None if it is empty.

    `column` was chosen for the row's file. Unless the user `named` it, the row may have any other layout.
    """
    own = normalise_name(column)
    cells, blank = _cells(row, own, ignore)
    record = _named_layout(own, cells) if named else _layout(own, cells, blank)
    if record is None:
        return None
    if cells:
        if media := [
            name
            for name, value in cells.items()
            if is_medium(name, value, "text" not in record and name not in READ_COLUMNS)
        ]:
            record["media"] = {name: value_hash(cells.pop(name)) for name in sorted(media)}
        for marker in PROVENANCE.keys() & {*cells, *record.get("names", ())}:
            cells = {name: value for name, value in cells.items() if name not in PROVENANCE[marker]}
        if "input_ids" in record:
            record |= {name: cells[name] for name in TOKEN_COLUMNS if name in cells}
        elif "text" not in record:
            _take_related(record, cells)
            _note_unused(record, cells)
        elif not named:  # the text may be one half of a pair
            _note_unused(record, {n: v for n, v in cells.items() if n in _OF_CHATS and texts_in("", v)})
    return record_json(record)


def record_json(record: dict[str, Any]) -> str:
    """Write a record as `json.dumps` does. msgspec is quicker, and gives the same text if it has only strings."""
    with suppress(msgspec.ValidationError, UnicodeEncodeError):
        strings = msgspec.convert(record, _Strings)
        return msgspec.json.format(msgspec.json.encode(strings), indent=0).decode()
    text = _to_json(record)
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def parse_record(text: str | bytes | memoryview) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # it has NaN or infinity
        return json.loads(text if isinstance(text, str) else bytes(text))


def value_hash(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


def _cells(row: Mapping[str, Any], own: str, ignore: Sequence[str]) -> tuple[Cells, list[str]]:
    """Return a row's filled columns, and the names of those with an empty string."""
    cells, blank = Cells(), []
    for given, value in row.items():
        if value == "":
            blank.append(normalise_name(given))
        elif not (is_null(value) or value in ([], {})):
            name = normalise_name(given)
            cells[f"{name}_2" if name in cells else name] = value
    above = ""
    while True:
        for name in ignore:
            cells = _without(cells, normalise_name(name), own)
        top = "." in own and own not in cells and next((n for n in cells if own.startswith(f"{n}.")), None)
        if not (top and top != above and isinstance(cells[top], dict)):
            return cells, blank
        # The neighbours of a nested chat count as columns.
        for name, value in _cells(cells.pop(above := top), "", ())[0].items():
            dotted = f"{top}.{name}"
            cells[dotted if name in cells or f"{own}.".startswith(f"{dotted}.") else name] = value


def _without(value: Any, ignored: str, kept: str = "") -> Any:
    """Remove a column or a field by its dotted name, which leads through lists."""
    if isinstance(inner := parsed(value), list):
        return [_without(item, ignored) for item in inner]
    if not isinstance(inner, dict):
        return value
    return {
        key: _without(item, ignored[len(name) + 1 :]) if ignored.startswith(f"{name}.") else item
        for key, item in inner.items()
        if (name := normalise_name(key)) != ignored or name == kept
    }


def _named_layout(own: str, cells: Cells) -> dict[str, Any] | None:
    names = (own, *CHAT_COLUMNS) if own in CHAT_COLUMNS else (own,)
    if (name := next((name for name in names if name in cells), None)) is None:
        return None
    value = cells.pop(name)
    if name == "input_ids":
        return {name: value}
    is_chat = name in CHAT_COLUMNS or not isinstance(value, str) or _is_chat(name, value)
    return {"chat" if is_chat else "text": value}


def _layout(own: str, cells: Cells, blank: Sequence[str]) -> dict[str, Any] | None:
    if own in cells and (own in CHAT_COLUMNS or (own not in READ_COLUMNS and _is_chat(own, cells[own]))):
        return _chat_and_reply(cells.pop(own), cells)
    for name in (*CHAT_COLUMNS, *filter(is_chat_name, cells)):
        if name in cells and (name in CHAT_COLUMNS or _is_chat(name, cells[name])):
            return _chat_and_reply(cells.pop(name), cells)
    if names := _row_pair(tuple(cells), tuple(blank)):
        return _pair(names, cells)
    if isinstance(chosen := cells.get("chosen"), str) and _SPEAKER.match(chosen):  # as in HH-RLHF
        said = _SPEAKER.split(cells.pop("chosen"))
        return {
            "chat": [{"role": r, "content": text} for r, text in zip(said[1::2], said[2::2], strict=True)]
        }
    if "input_ids" in cells:
        return {"input_ids": cells.pop("input_ids")}
    for name, value in cells.items():
        if name not in (*_NEVER_THE_CHAT, "prompt") and _is_chat(name, value):
            return {"chat": cells.pop(name)}
    request = next((name for name in REQUESTS if name in cells), None)
    if (name := own if own in cells and "text" not in cells else "text") in cells and name not in REQUESTS:
        return _named_layout(name, cells)
    if request:
        reply = {"prompt": "completion", "instruction": "output"}.get(request, "response")
        lacks = f"its `{reply}` is missing; to train on `{request}` alone, set dataset.column"
        return {"lacks": lacks, "request": cells.pop(request), "names": [request]}
    if own != "text" and any(texts_in(n, value) for n, value in cells.items() if n not in CONTEXT_COLUMNS):
        return {"lacks": f"its `{own}` is missing, and it has no other chat"}
    return None


def _chat_and_reply(chat: Any, cells: Cells) -> dict[str, Any]:
    """Read a chat, and its last reply if that has a column of its own."""
    reply = next((name for name in _AFTER_CHAT if name in cells), None)
    if not (reply and holds_turns(chat) and role_of(parsed(chat)[-1]) == "user"):
        return {"chat": chat}
    cells["the chat"] = chat
    return _pair(("the chat", reply), cells)


def _pair(names: tuple[str, str], cells: Cells) -> dict[str, Any]:
    request, reply = cells.get(names[0], ""), cells.pop(names[1], "")
    if request and holds_turns(reply) and _repeats(parsed(reply), request):
        return {"chat": reply}
    cells.pop(names[0], None)
    return {"request": request, "reply": reply, "names": names}


@functools.lru_cache(1024)
def _row_pair(filled: tuple[str, ...], blank: tuple[str, ...]) -> tuple[str, str] | None:
    return pair_among(filled, filled) or pair_among(filled, blank) or pair_among(blank, filled)


def _is_chat(name: str, value: Any) -> bool:
    if isinstance(value, str) and _WRITTEN_CHAT.match(value):  # a broken one is a bad row, not plain text
        return True
    if not (isinstance(items := parsed(value), list) and items and isinstance(items[0], dict)):
        return False
    return may_be_chat(name, items[0]) if is_chat_name(name) else holds_turns(items)


def _repeats(turns: list[Any], request: Any) -> bool:
    """Tell whether a reply's turns are the whole chat, as in preference data with an implicit prompt."""
    asked = list(_said([turn for turn in turns if role_of(turn) == "user"]))
    return bool(asked) and any(_is_held(text, asked) for text in _said(parsed(request)))


def _take_related(record: dict[str, Any], cells: Cells) -> None:
    """Move the columns that belong to a chat or a pair into its record."""
    is_text_pair = "request" in record and not holds_turns(record["request"])
    for field, names in (_BESIDE_CHAT | _BESIDE_PAIR if is_text_pair else _BESIDE_CHAT).items():
        for name in names:
            if name in cells and _belongs(field, cells[name], record):
                record[field] = cells.pop(name)
                break
    for name in sorted(filter(SWITCH.search, cells)):
        value = cells[name]
        is_word = str(value).strip().lower() in _SWITCH_WORDS
        if name in (*REASONING_COLUMNS, "complex_cot") and isinstance(value, str) and not is_word:
            if "request" in record and "reasoning" not in record:
                record["reasoning"] = cells.pop(name)
        elif is_word or not (name_kind(name) or _MEASURE.search(name) or texts_in(name, value)):
            record.setdefault("switches", {})[name] = cells.pop(name)


def _belongs(field: str, value: Any, record: Mapping[str, Any]) -> bool:
    if field in ("system", "rejected") and isinstance(value, int | float):  # an id or a flag
        return False
    if field == "rejected":
        return True
    if field == "label":
        return str(value).lower() == "false"
    # Alpaca's input always follows its instruction. Other requests may have been filled in already.
    if record.get("names", ["instruction"])[0] != "instruction" and (texts := texts_in("", value)):
        return not all(_is_held(text, [str(record["request"])]) for text in texts)
    return True


def _note_unused(record: dict[str, Any], cells: Cells) -> None:
    """Add the remaining columns whose text the record does not hold."""
    partners = [_PARTNERS.get(name) for name in record.get("names", ())]
    found = {name: texts_in("" if name in partners else name, value) for name, value in cells.items()}
    if not any(found.values()):
        return
    said = list(
        _said([parsed(v) for name, v in record.items() if name not in ("names", "media", "rejected")])
    )
    unused = [
        name
        for name, texts in found.items()
        if texts and not (_is_formatted(name, cells[name], said) or all(_is_held(t, said) for t in texts))
    ]
    if unused:
        record["unused"] = {name: cells[name] for name in sorted(unused)}


def _said(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in _NOT_SAID and name != "metadata"]
    if isinstance(value, list):
        for item in value:
            yield from _said(item)
    elif value is not None:
        yield str(value)


def _is_held(text: str, said: Sequence[str]) -> bool:
    """Tell whether a text is among those of a chat. Copies often differ in case, spacing and quotes."""
    if any(text in each for each in said):
        return True
    return _squeezed(text) in _squeezed("".join(said))


def _squeezed(text: str) -> str:
    return re.sub(r"""[\s"'`‘’“”.,\\]+""", "", text.casefold())


def _is_formatted(name: str, value: Any, said: Sequence[str]) -> bool:
    """Tell whether a column is the same chat in some prompt format, as the `text` of Alpaca is."""
    if not (_FORMATTED.fullmatch(name) and isinstance(value, str)):
        return False
    held = [text for text in said if text.strip() in value]
    room = _FORMAT_CHARACTERS + _FORMAT_CHARACTERS_PER_TEXT * len(held)
    return len(held) > 1 and len(value) - sum(map(len, held)) <= room


def without_nulls(value: Any, name: str = "") -> Any:
    """Drop the null fields that Arrow adds to structs, and decode a turn's text if it is stored as binary."""
    if isinstance(value, dict):
        return {key: without_nulls(item, key) for key, item in value.items() if item is not None}
    if isinstance(value, bytes) and name in _BINARY_TEXT:
        return value.decode()
    return [without_nulls(item, name) for item in value] if isinstance(value, list) else value
