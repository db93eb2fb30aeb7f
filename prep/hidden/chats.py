"""Chats, in either common spelling, as the messages and tools that a chat template takes."""

import json
from typing import Any

from prep.core.names import printable
from prep.text.records import CHAT_COLUMNS

Message = dict[str, Any]

_ROLES = {
    "human": "user", "user": "user", "system": "system", "developer": "system",
    "gpt": "assistant", "assistant": "assistant", "function_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool",
}  # fmt: skip


class BadChat(Exception):
    """Its message says what is wrong with the row."""


def is_chat(record: dict[str, Any]) -> bool:
    return not isinstance(record["value"], str) or record["column"].lower() in CHAT_COLUMNS


def messages_of(record: dict[str, Any], renders_calls: bool) -> list[Message]:
    """Where the template has no place for tool calls they become the turn's text, so that none is lost."""
    turns = _decoded(record["value"], "its chat")
    if not isinstance(turns, list):
        raise BadChat("its chat is not a list of turns")
    messages = [_message(_decoded(turn, f"turn {at}"), at, renders_calls) for at, turn in enumerate(turns)]
    if (
        isinstance(system := record["system"], str)
        and system
        and messages
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def tools_of(record: dict[str, Any]) -> list[dict[str, Any]] | None:
    listed = _decoded(record["tools"] or [], "its tools column") or []
    tools = [_decoded(tool, "a tool") for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadChat("its tools are not a list of objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _message(turn: Any, at: int, renders_calls: bool) -> Message:
    if not isinstance(turn, dict):
        raise BadChat(f"turn {at} is not an object with a role and a content")
    spelt = str(turn.get("from") or turn.get("role")).strip().lower()
    if spelt not in _ROLES:
        raise BadChat(f"turn {at} has the role {printable(spelt)}, and prep knows {', '.join(_ROLES)}")
    content = _text(turn.get("value") or turn.get("content"), at)
    message = {"role": _ROLES[spelt], "content": content}
    message |= {name: turn[name] for name in ("tool_call_id", "name") if turn.get(name)}
    if thinking := turn.get("thinking") or turn.get("reasoning_content"):
        message |= {"thinking": thinking, "reasoning_content": thinking}
    calls = turn.get("tool_calls") or turn.get("function_call")
    if spelt == "function_call" and renders_calls:
        calls, message["content"] = content, ""
    if calls and renders_calls:
        message["tool_calls"] = _calls(calls, at)
    elif calls:
        written = (json.dumps(call["function"], ensure_ascii=False) for call in _calls(calls, at))
        message["content"] = "\n".join([*filter(None, [content]), *written])
    return message


def _text(content: Any, at: int) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise BadChat(f"turn {at} holds a part that is not text, such as an image")
        return "\n".join(parts)
    return (
        content
        if isinstance(content, str)
        else ""
        if content is None
        else json.dumps(content, ensure_ascii=False)
    )


def _calls(value: Any, at: int) -> list[dict[str, Any]]:
    what, calls = f"the tool call of turn {at}", []
    listed = _decoded(value, what)
    for each in listed if isinstance(listed, list) else [listed]:
        call = _decoded(each, what)
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and "name" in function):
            raise BadChat(f"{what} names no function")
        # OpenAI stores the arguments as a string, and templates expect an object.
        arguments = _decoded(function.get("arguments") or {}, f"the arguments of {what}")
        own_id = {"id": call["id"]} if "id" in call else {}
        calls.append(
            {**own_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _decoded(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadChat(f"{what} is not valid JSON ({error})") from None
