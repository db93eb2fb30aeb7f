"""Turns a row's record into a chat, a prompt with its completion, token ids or plain text."""

from typing import Any, NamedTuple

import numpy as np

from prep.chat.turns import BadChat, Chat, Turn, parse_json, read_tools, read_turns
from prep.core.arrays import Array
from prep.core.untrusted import printable, some
from prep.text.prose import parsed
from prep.text.records import MASK_COLUMNS, holds_turns, parse_record, role_of

_IGNORED_LABEL = -100
_FLAGS = {"true": True, "false": False}


class Tokenized(NamedTuple):
    ids: Array
    mask: Array


class TextPair(NamedTuple):
    """A prompt and its completion, both given as text. The prompt may have been through a template."""

    prompt: str
    completion: str
    chat: Chat


Row = Chat | TextPair | Tokenized | str


def read_row(text: str | bytes | memoryview, is_record: bool) -> Row:
    """Parse a row as `Corpus(chats=True)` gives it. Raise BadChat if it is invalid."""
    if isinstance(text, str) and not is_record:
        return text
    record = parse_record(text)
    if "media" in record:
        names = list(record["media"])
        raise BadChat(
            f"it has images, audio or video in {quoted(names)}, and prep takes only text; "
            f"to train without them, pass {ignoring(names)}"
        )
    if "lacks" in record:
        raise BadChat(printable(record["lacks"]))
    if "text" in record:
        if names := list(record.get("unused", ())):
            raise BadChat(
                f"its text stands beside {quoted(names)}. Rename a request and its reply to `prompt` and "
                f"`completion`, or pass {ignoring(names)} to train on the text alone"
            )
        return str(record["text"])
    if "input_ids" in record:
        return _tokenized(record["input_ids"], record)
    if "label" in record:
        raise BadChat(
            "its `label` is false, which marks a bad completion; filter such rows out with dataset.where, "
            "or name the column in dataset.ignore"
        )
    return _chat(read_turns(record["chat"]), record) if "chat" in record else _pair(record)


def quoted(names: list[str]) -> str:
    return some((f"`{name[:60]}`" for name in names), 20)


def ignoring(names: list[str]) -> str:
    return printable(f"dataset.ignore={','.join(names)}")


def _pair(record: dict[str, Any]) -> Chat | TextPair:
    request, reply = record["request"], record["reply"]
    if reply == "":  # Alpaca has a few
        return Chat([], None, {})
    is_text = record["names"][0] == "instruction" and isinstance(reply, str)  # it may ask for a chat in JSON
    asked, replied = _turns_in(request, "its prompt"), None if is_text else _turns_in(reply, "its completion")
    if record["names"][1] == "answers" and "tools" in record:  # xLAM's are calls
        replied = read_turns([{"role": "function_call", "content": reply}])
    are_texts = asked is None and replied is None
    earlier = _history(record.get("history"))
    if asked is None:
        beside = [record[name] for name in ("input", "context") if name in record]
        earlier += [turn for each in beside if holds_turns(each) for turn in read_turns(each)]
        texts = [each for each in (request, *beside) if each != "" and not holds_turns(each)]
        asked = [Turn("user", "\n\n".join(_one_turn("user", each).content for each in texts))]
    turns = [*earlier, *asked]
    # As in TRL, only the completion is trained on.
    if record["names"][0] == "prompt" or (record["names"][0] == "the chat" and "rejected" in record):
        turns = [turn._replace(trained=False) if turn.role == "assistant" else turn for turn in turns]
    turns += [_one_turn("assistant", reply)] if replied is None else replied
    chat = _chat(_with_reasoning(turns, record.get("reasoning")), record)
    if are_texts and record["names"][0] == "prompt":
        return TextPair(_one_turn("user", request).content, turns[-1].content, chat)
    return chat


def _one_turn(role: str, value: Any) -> Turn:
    return Turn(role, value) if isinstance(value, str) else read_turns([{"role": role, "content": value}])[0]


def _turns_in(value: Any, what: str) -> list[Turn] | None:
    """Return the turns in a prompt or a completion, or None if it is the text of one turn, which may be JSON."""
    if isinstance(value, str):  # `clean` and CSV store a single turn as JSON too
        turns = [value] if role_of(parsed(value)) else value if holds_turns(value) else None
        return read_turns(turns, what) if turns else None
    items = value if isinstance(value, list) else [value]
    has_roles = any(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        if not any(holds_turns(f"[{item}]") for item in value):
            raise BadChat(f"{what} is a list of strings, and not one text or a list of turns")
        has_roles = True
    return read_turns(items, what) if has_roles else None


def _history(value: Any) -> list[Turn]:
    """Read earlier turns, which Alpaca's format gives as pairs of texts."""
    items = parse_json(value or [], "its history")
    if not (isinstance(items, list) and all(isinstance(item, list | dict) for item in items)):
        raise BadChat("its `history` is neither a list of turns nor a list of pairs of a request and a reply")
    if any(isinstance(item, list) and len(item) != 2 for item in items):
        raise BadChat("its `history` has an item that is not a pair of a request and a reply")
    return read_turns(
        [{"user": i[0], "assistant": i[1]} if isinstance(i, list) else i for i in items], "its history"
    )


def _with_reasoning(turns: list[Turn], reasoning: str | None) -> list[Turn]:
    """Give the last reply the reasoning in the row's own column."""
    if not (reasoning and turns and (last := turns[-1]).role == "assistant"):
        return turns
    if reasoning.strip() in last.reasoning or reasoning.strip() in last.content:
        return turns
    if last.reasoning or "</think>" in last.content:
        raise BadChat(
            "its column of reasoning and the reasoning of its reply differ; name the column in dataset.ignore"
        )
    return [*turns[:-1], last._replace(reasoning=reasoning)]


def _chat(turns: list[Turn], record: dict[str, Any]) -> Chat:
    if turns and (system := record.get("system")):
        is_turn = role_of(parsed(system)) == "system"
        [own] = read_turns([system if is_turn else {"role": "system", "content": system}])
        if turns[0].role != "system":
            turns.insert(0, own)
        elif own.content.strip() not in turns[0].content:
            raise BadChat("its `system` column and its system turn differ; name the column in dataset.ignore")
    variables = parse_json(record.get("chat_template_kwargs") or {}, "its chat_template_kwargs")
    if not isinstance(variables, dict):
        raise BadChat("its chat_template_kwargs are not an object")
    tools = read_tools(record.get("tools") or variables.get("tools"))
    switches = {
        name: _FLAGS.get(str(each).lower(), each) for name, each in record.get("switches", {}).items()
    }
    return Chat(turns, tools, variables, switches, record.get("unused", {}), "rejected" in record)


def _tokenized(value: Any, more: dict[str, Any]) -> Tokenized:
    ids = _integers(value, "input_ids", None)
    if more.get("seq_start_id") is not None:
        raise BadChat(
            "it has `seq_start_id`, so it is packed and its mask is shifted; use the rows it was made from"
        )
    if len(_integers(more.get("seq_lengths", []), "seq_lengths", None)) > 1:
        raise BadChat("its `seq_lengths` say that it is packed; use the rows it was made from")
    columns = {
        name: _integers(more[name], name, len(ids))
        for name in (*MASK_COLUMNS, "attention_mask")
        if name in more
    }
    if len(ids) and columns.keys().isdisjoint(MASK_COLUMNS):
        raise BadChat(f"it has input_ids, but none of {', '.join(MASK_COLUMNS)}")
    mask = np.ones(len(ids), bool)
    for name, column in columns.items():
        if name == "labels":
            if ((column != ids) & (column != _IGNORED_LABEL)).any():
                raise BadChat("its `labels` are neither its input_ids nor -100; they must not be shifted")
            mask &= column != _IGNORED_LABEL
        elif ((column != 0) & (column != 1)).any():
            raise BadChat(f"its `{name}` holds other values than 0 and 1")
        else:
            mask &= column == 1
    unpadded = columns["attention_mask"] == 1 if "attention_mask" in columns else slice(None)
    if (
        "position_ids" in more
        and 0 in _integers(more["position_ids"], "position_ids", len(ids))[unpadded][1:]
    ):
        raise BadChat("its `position_ids` say that it is packed; use the rows it was made from")
    return Tokenized(ids[unpadded], mask[unpadded])


def _integers(value: Any, name: str, length: int | None) -> Array:
    listed = parse_json(value, f"its {name}")
    if not (
        isinstance(listed, list)
        and all(isinstance(n, int | float) and abs(n) < 2**32 and n == int(n) for n in listed)
    ):
        raise BadChat(f"its `{name}` is not a list of integers")
    if length not in (None, len(listed)):
        raise BadChat(f"its `{name}` has {len(listed):,} values for {length:,} input_ids")
    return np.array(listed, np.int64)
