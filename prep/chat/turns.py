"""Reads the turns of a chat, in the OpenAI or ShareGPT format. Each field is used or refused."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple

from prep.core.untrusted import printable
from prep.text.prose import is_media_name
from prep.text.records import REASONING_COLUMNS, ROLES, SURROGATE, describes_turn, exchange_fields, is_null

_PLAIN_ROLES = ("user", "assistant", "system")
_TEXTS = ("value", "content", "refusal")
_TRAIN_FLAGS = ("weight", "loss_weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
_FLAG_WORDS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
_PASSED_ON = ("tool_call_id", "name")
_USED = {
    "role",
    "from",
    "tool_calls",
    "function_call",
    "masked",
    *_TEXTS,
    *REASONING_COLUMNS,
    *_TRAIN_FLAGS,
    *_PASSED_ON,
}
_DEFAULTS = {"eot": True, "ipython": False, "prefix": False, "type": "message"}
"""Fields of torchtune and of some APIs, with the values at which they change nothing."""
_PART_FIELDS = {"type", "text", "index", "annotations", "cache_control", *_TRAIN_FLAGS}
_PART_TYPES = ("text", "input_text", "output_text")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_FIELDS = {"name", "type", "function", *_ARGUMENTS}
_WRAPPED_CALL = re.compile(
    r"\s*(?:<think>(.*?)</think>\s*)?(?:<tool_call>(.*)</tool_call>\s*|(.*))", re.DOTALL
)
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class BadChat(Exception):
    """A row is not a valid chat. The message says why."""


class Turn(NamedTuple):
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    content: str
    reasoning: str = ""
    trained: bool = True
    """False for a turn that is context only. For other roles than `assistant`, only train_on=all reads it."""
    calls: tuple[dict[str, Any], ...] = ()
    written_call: str = ""
    """The text of a `function_call` turn. If it is no call in JSON, it is the content, and `calls` is empty."""
    others: Mapping[str, Any] = _NOTHING
    """Fields that go to the template as they are."""
    unknown: tuple[str, ...] = ()
    """Those of them that only a template could give a meaning."""


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]
    """The row's own variables for the template."""
    switches: Mapping[str, Any] = _NOTHING
    """Columns that set a variable of the same name, if the template has one."""
    columns: Mapping[str, Any] = _NOTHING
    """Columns of text that only the template could use."""
    has_rejected: bool = False
    """Whether it is the chosen side of a preference pair."""


def read_turns(value: Any, what: str = "its chat") -> list[Turn]:
    turns = parse_json(value, what)
    if not isinstance(turns, list):
        raise BadChat("it holds neither text nor a list of turns")
    found = list[Turn]()
    for item in turns:
        is_plain = type(item) is dict and len(item) == 2 and item.get("role") in _PLAIN_ROLES
        if is_plain and type(item.get("content")) is str:  # most turns are, and need no more checks
            found.append(Turn(item["role"], item["content"]))
            continue
        if isinstance(item, str) and not item.lstrip().startswith("{"):
            raise BadChat(
                f"turn {len(found)} is a text without a role; give each turn a `role` and a `content`"
            )
        if type(item) is not dict:
            item = parse_json(item, f"turn {len(found)}")
        if isinstance(item, dict) and "role" not in item and "from" not in item:
            found += (_turn(each, at) for at, each in enumerate(_exchange(item), len(found)))
        else:
            found.append(_turn(item, len(found)))
    return found


def _exchange(item: dict[str, Any]) -> list[dict[str, Any]]:
    """Divide an item that holds both a request and its reply, as Capybara's do, into turns."""
    if not (names := exchange_fields(item)):
        return [item]
    rest = {name: value for name, value in item.items() if name not in (*names, "system")}
    system = [{"role": "system", "content": item["system"]}] if item.get("system") else []
    asked, replied = (item[name] for name in names)
    return [*system, {"role": "user", "content": asked}, rest | {"role": "assistant", "content": replied}]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return a row's tools in OpenAI's format, or None if it has none."""
    if not value:
        return None
    listed = parse_json(value, "its tools column") or []
    tools = [parse_json(tool, "a tool") for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadChat("its tools are not a list of objects")
    return list(map(_tool, tools)) or None


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    tool = tool if "function" in tool else {"type": "function", "function": tool}
    # Tables hold schemas as strings, since each tool's has other fields.
    function = parse_json(tool["function"], "a tool")
    if isinstance(function, dict) and isinstance(schema := function.get("parameters"), str):
        with suppress(BadChat):
            function = function | {"parameters": parse_json(schema, "")}
    return tool | {"function": function}


def _turn(turn: Any, at: int) -> Turn:
    if not isinstance(turn, dict):
        raise BadChat(f"turn {at} is not an object with a role and a content")
    if not (role := turn.get("from") or turn.get("role")):
        raise BadChat(f"turn {at} has no `role` and no `from`")
    given_role = str(role).strip().lower()
    if given_role not in ROLES:
        raise BadChat(
            f"turn {at} has the role {printable(given_role[:40])}, and prep knows {', '.join(ROLES)}"
        )
    role, is_call = ROLES[given_role], given_role in ("function_call", "tool_call")
    if len(turn) == 2 and not is_call and isinstance(text := turn.get("content", turn.get("value")), str):
        return Turn(role, text)
    turn = {name: value for name, value in turn.items() if not is_null(value)}
    given = _one_of(turn, _TEXTS, at)
    if given == "" and role == "tool":  # an empty list or object is a result too
        given = next((turn[name] for name in _TEXTS if turn.get(name, "") != ""), "")
    content, thought = _text(given, role, at)
    reasoning = _one_of(turn | {"content": thought}, (*REASONING_COLUMNS, "content"), at)
    if not isinstance(reasoning, str):
        raise BadChat(f"the reasoning of turn {at} is not a string")
    calls = _one_of(turn, ("tool_calls", "function_call"), at)
    if not (calls or reasoning or any(name in turn for name in _TEXTS)):  # it would teach the model to stop
        raise BadChat(f"turn {at} has no `content` and no `value`")
    written, parsed = "", _calls(calls, at) if calls else ()
    if is_call and not calls:
        written = content
        with suppress(BadChat):  # the text will do for a template that has no field for calls
            parsed, thought = _written_calls(content, at)
            content, reasoning = "", "\n".join(filter(None, (reasoning, thought)))
    if role != "assistant" and (parsed or reasoning):
        raise BadChat(f"turn {at} has {'tool_calls' if parsed else 'reasoning'}, but its role is {role}")
    unknown = tuple(name for name, value in turn.items() if _is_unknown(name, value) and value != content)
    if media := next(filter(is_media_name, unknown), None):
        raise BadChat(f"turn {at} has `{printable(media[:40])}`, and prep takes only text")
    others = {name: turn[name] for name in (*filter(turn.get, _PASSED_ON), *unknown)}
    return Turn(
        role,
        content,
        reasoning,
        _is_trained(turn, at, strict=role == "assistant"),
        parsed,
        written,
        others,
        unknown,
    )


def _is_unknown(name: str, value: Any) -> bool:
    if name in _USED or describes_turn(name):
        return False
    return value not in ("", [], {}, _DEFAULTS.get(name))


def _one_of(turn: dict[str, Any], names: tuple[str, ...], at: int) -> Any:
    """Return the value of whichever of these synonyms is filled. They must not disagree."""
    filled = [name for name in names if turn.get(name, "") not in ("", [], {})]
    if other := next((name for name in filled if turn[name] != turn[filled[0]]), None):
        raise BadChat(f"turn {at} has both `{filled[0]}` and `{other}`, and they differ")
    return turn[filled[0]] if filled else ""


def _is_trained(turn: dict[str, Any], at: int, strict: bool = True) -> bool:
    trained = True
    for name in (name for name in (*_TRAIN_FLAGS, "masked") if name in turn):
        if isinstance(flag := turn[name], str):
            flag = _FLAG_WORDS.get(flag.strip().lower())
        if flag in (0, 1):
            trained &= bool(flag) != (name == "masked")
        elif strict:
            shown = printable(json.dumps(turn[name])[:40])
            raise BadChat(f"the `{name}` of turn {at} is {shown}, and a loss mask holds only 0 or 1")
    return trained


def _text(content: Any, role: str, at: int) -> tuple[str, str]:
    """Return a turn's text, and the reasoning among its parts. Other values, such as a tool's result, become JSON."""
    if isinstance(content, str):
        return content, ""
    if (parts := _parts(content, role)) is None:
        return json.dumps(content, ensure_ascii=False), ""
    texts, thoughts = list[str](), list[str]()
    for part in ({"text": part} if isinstance(part, str) else part for part in parts):
        kind = str(part.get("type") or "text") if isinstance(part, dict) else ""
        is_thought = role == "assistant" and (
            kind in REASONING_COLUMNS or bool(kind and part.get("thought") is True)
        )
        text = kind and next(
            (part[name] for name in ("text", kind, "content", "value") if part.get(name) is not None), None
        )
        if is_thought and isinstance(text, list):  # Mistral nests parts of text
            text = _text(text, "user", at)[0]
        if media := _medium(part, role):
            raise BadChat(f"turn {at} holds a part that is not text: {media}")
        if not (isinstance(text, str) and (is_thought or "text" in part or kind in ("text", "refusal"))):
            raise BadChat(f"turn {at} holds a part that is not text: {printable(kind[:40])}")
        if not _is_trained({name: value for name, value in part.items() if value is not None}, at):
            raise BadChat(f"turn {at} sets `weight` or `train` for one part, and prep masks whole turns")
        (thoughts if is_thought else texts).append(text)
    return "\n".join(texts), "\n".join(thoughts)


def _parts(content: Any, role: str) -> list[Any] | None:
    """Return the parts that a content is made of, or None if it is data."""
    parts = content if isinstance(content, list) else [content]
    if any(_medium(part, role) for part in parts):
        return parts
    if role == "tool":  # the hits of a search often have a `text` or a `type` among their fields
        is_list = isinstance(content, list) and content
        return (
            parts if is_list and all(isinstance(each, str) or _is_only_text(each) for each in parts) else None
        )
    if not isinstance(content, list):
        return parts if _is_only_text(content) and "type" in content else None
    are_parts = (
        isinstance(part, str) or (isinstance(part, dict) and {"type", "text"} & {*part}) for part in parts
    )
    return parts if all(are_parts) else None


def _is_only_text(part: Any) -> bool:
    return (
        isinstance(part, dict)
        and isinstance(part.get("text"), str)
        and (part.get("type") or "text") in _PART_TYPES
        and all(name in _PART_FIELDS or value is None for name, value in part.items())
    )


def _medium(part: Any, role: str) -> str | None:
    """Name the image, audio or video that a part holds. Data, such as a tool's result, may just mention one."""
    if not isinstance(part, dict):
        return None
    filled = {name for name, value in part.items() if value is not None} - {"type", "text", "index"}
    if is_media_name(kind := str(part.get("type"))):
        return None if role == "tool" and filled & {"title", "name", "id"} else kind
    return min(filled) if role in ("user", "system") and filled and all(map(is_media_name, filled)) else None


def _written_calls(text: str, at: int) -> tuple[tuple[dict[str, Any], ...], str]:
    """Return the calls in the text of a `function_call` turn, and the reasoning before them."""
    found = _WRAPPED_CALL.fullmatch(text)
    assert found
    calls = _calls(re.split(r"</tool_call>\s*<tool_call>", found[2]) if found[2] else found[3] or "", at)
    if not calls:
        raise BadChat(f"turn {at} calls no function")
    return calls, (found[1] or "").strip()


def _calls(value: Any, at: int) -> tuple[dict[str, Any], ...]:
    what, calls = f"the tool call of turn {at}", []
    listed = parse_json(value, what)
    for each in listed if isinstance(listed, list) else [listed]:
        call = parse_json(each, what)
        function = parse_json(call.get("function", call), what) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadChat(f"{what} names no function")
        # OpenAI stores the arguments as a string, and templates expect an object.
        given = _one_of({k: v for k, v in function.items() if v}, _ARGUMENTS, at)
        arguments = parse_json(given or {}, f"the arguments of {what}")
        if isinstance(arguments, str) and arguments.startswith("{"):  # they were encoded twice
            with suppress(BadChat):
                arguments = parse_json(arguments, what)
        if not any(function.get(name) is not None for name in _ARGUMENTS):
            for name, other in (call | function).items():
                if other and (name in _ARGUMENTS or (name not in _CALL_FIELDS and _is_unknown(name, other))):
                    raise BadChat(f"{what} has `{printable(name[:40])}`, and no `arguments` beside its name")
        own_id = {"id": call["id"]} if "id" in call else {}
        calls.append(
            {**own_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return tuple(calls)


def parse_json(value: Any, what: str) -> Any:
    """Parse a string as JSON or as a Python literal. Return any other value unchanged."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        # pandas writes lists into a CSV as Python does. numpy's arrays lack the commas, and are refused.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(literal := ast.literal_eval(value.strip()), list | dict):
                return _without_surrogates(literal)
        raise BadChat(f"{what} is not valid JSON ({error})") from None
    return _without_surrogates(parsed) if "\\ud" in value or "\\uD" in value else parsed


def _without_surrogates(value: Any) -> Any:
    """Replace each lone surrogate, which no tokenizer takes."""
    paired = json.loads(json.dumps(value))
    return json.loads(SURROGATE.sub("\ufffd", json.dumps(paired, ensure_ascii=False)))
