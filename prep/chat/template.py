"""A chat template, and the form in which it wants reasoning, tool calls and text, as found by trial renders."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from prep.chat.jinja import compile_template
from prep.chat.rows import ignoring, quoted
from prep.chat.turns import BadChat, Chat, Turn
from prep.core.errors import one_line
from prep.core.untrusted import printable
from prep.text.prose import parsed
from prep.text.records import REASONING_COLUMNS

Message = dict[str, Any]

_SWITCH = re.compile("think|reason|(?:^|_)cot(?:_|$)")
_SWITCH_VALUES = (True, False, "thinking")
_TAG = re.compile(r"""<[^\s<>'"{}%]+>""")
_GIVEN = ("messages", "tools", "add_generation_prompt")
_INLINE = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_REASONING_FIELD = re.compile(r"""[.'"](\w*(?:think|thought|reason|analysis|plan)\w*)""")
_ASKED, _THOUGHT, _SAID = "Trial question", "Trial thought", "Trial answer"
_CALL = {
    "id": "trial0001",
    "type": "function",
    "function": {"name": "trial_tool", "arguments": {"key": "v7"}},
}


@dataclass(frozen=True)
class Form:
    """How turns are written for one template."""

    text_as_parts: bool = False
    arguments_as_text: bool = False
    calls_as_text: bool = False
    call_layout: Literal["nested", "flat", "function_call"] = "nested"
    """A call's name and arguments stand under `function`, in the call itself, or in the turn's `function_call`."""
    tool_role: str = "tool"
    reasoning_fields: tuple[str, ...] = REASONING_COLUMNS
    reasoning_inline: bool = False
    """It reads no reasoning field, so reasoning is written before the text, in <think> tags."""
    inline_to_field: bool = False
    """It has a reasoning field and would lose <think> tags or print them as text, so they are opened."""


class Template:
    """It is safe to share between threads. With `keep_history`, a switch that keeps old reasoning is used."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], keep_history: bool) -> None:
        self._render, self._names = compile_template(source)
        self._source, self._variables = source, {**special_tokens, "documents": None}
        tags = {
            "<think>",
            "</think>",
            *_TAG.findall(source),
            *_TAG.findall(special_tokens.get("eos_token", "")),
        }
        self._markup = re.compile(f"({'|'.join(map(re.escape, sorted(tags)))}|/(?:no_?)?think\\b)")
        self.form = Form()
        self.switches: dict[str, Any] = {}
        """The variables that are set for chats with reasoning."""
        self._find_form()
        self._find_reasoning(keep_history)
        self.has_system_role = self._prints_system()
        self.has_tools = "tools" in self._names
        self.generation_prompt = self._trial([], self.form).partition(_ASKED)[2]
        """What follows the text of the last question."""
        self.always_prompts = self._always_prompts()
        """Whether it opens another reply after every chat, even if it is not asked to."""

    def fitted(self, chat: Chat) -> Chat:
        """Return a chat as this template can take all of it, or raise BadChat with what nothing would use."""
        for at, turn in enumerate(chat.turns):
            if turn.unknown and (unread := [name for name in turn.unknown if not self._reads(name)]):
                raise BadChat(
                    f"turn {at} has the field {quoted(unread)}, which neither prep nor the chat template reads; "
                    f"to leave it out, pass {ignoring([f'COLUMN.{name}' for name in unread])}, "
                    "with the name of the chat's column for COLUMN"
                )
        if chat.switches or chat.columns:
            if unused := [name for name in chat.columns if name not in self._names or name in _GIVEN]:
                raise unused_columns(unused)
            own = {name: parsed(value) for name, value in chat.columns.items()}
            own |= {name: value for name, value in chat.switches.items() if name in self._names}
            chat = chat._replace(variables=own | chat.variables)
        if chat.tools and not self.has_tools:
            listed, (first, *rest) = _json([tool["function"] for tool in chat.tools]), chat.turns
            if first.role == "system":
                turns = [first._replace(content=f"{first.content}\n\n{listed}".lstrip()), *rest]
            else:
                turns = [Turn("system", listed), *chat.turns]
            chat = chat._replace(turns=turns, tools=None)
        if chat.turns[0].role == "system" and not self.has_system_role:
            chat = chat._replace(turns=_without_system_role(chat.turns))
        return chat

    def _reads(self, field: str) -> bool:
        """Tell whether the template may read a turn's field of this name."""
        return re.search(rf"""[.'"]{re.escape(field)}\b""", self._source) is not None

    def with_slots(self, text: str, slot: Callable[[str], str]) -> str:
        """Replace each stretch of a text by its `slot`. Outer white space and the template's own tags stay."""
        if ("<" in text or "think" in text) and len(parts := self._markup.split(text)) > 1:
            return "".join(part if at % 2 else self.with_slots(part, slot) for at, part in enumerate(parts))
        if not (core := text.strip()):
            return text
        return slot(core) if core is text else text.replace(core, slot(core), 1)

    def messages(self, turns: Sequence[Turn]) -> list[Message]:
        is_plain = not self.form.text_as_parts
        return [
            {"role": role, "content": content}
            if is_plain
            and not (reasoning or calls or written or others or role == "tool" or "<think>" in content)
            else self._message(turns[at], at)
            for at, (role, content, reasoning, _, calls, written, others, _) in enumerate(turns)
        ]

    def variables(self, chat: Chat) -> dict[str, Any]:
        """Return what the template gets beside the messages."""
        reasons = self.switches and any(map(_has_reasoning, chat.turns))
        return self._variables | (self.switches if reasons else {}) | chat.variables | {"tools": chat.tools}

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool = False) -> str:
        try:
            return self._render(variables | {"messages": messages, "add_generation_prompt": prompt})
        except Exception as error:  # a template may raise anything
            raise BadChat(f"the chat template refuses it ({printable(one_line(error))})") from None

    def _message(self, turn: Turn, at: int) -> Message:
        form, content, reasoning = self.form, turn.content, turn.reasoning
        message: Message = {"role": form.tool_role if turn.role == "tool" else turn.role, "content": content}
        if turn.others:
            message |= turn.others
        if turn.written_call and not (turn.calls or form.calls_as_text):
            raise BadChat(f"the tool call of turn {at} is not JSON with a `name` and `arguments`")
        if turn.calls and form.calls_as_text:
            written = (_json(call["function"]) for call in turn.calls)
            content = turn.written_call or "\n".join([*filter(None, [content]), *written])
            reasoning = "" if reasoning in turn.written_call.rpartition("</think>")[0] else reasoning
        opens = form.inline_to_field and turn.role == "assistant" and not reasoning
        if opens and (inline := _INLINE.fullmatch(content)):
            reasoning, content = inline[1].strip(), inline[2]
        if reasoning and form.reasoning_inline:
            if reasoning.strip() not in content.rpartition("</think>")[0]:
                content = f"<think>\n{reasoning}\n</think>\n\n{content}"
        elif reasoning:
            message |= dict.fromkeys(form.reasoning_fields, reasoning)
        if turn.calls and not form.calls_as_text:
            calls = [_with_text(call) if form.arguments_as_text else call for call in turn.calls]
            if form.call_layout == "function_call":
                message["function_call"] = calls[0]["function"]
            else:
                flat = form.call_layout == "flat"
                message["tool_calls"] = [call | call["function"] for call in calls] if flat else calls
        message["content"] = [{"type": "text", "text": content}] if form.text_as_parts else content
        return message

    def _trial(self, turns: list[Turn], form: Form, switches: Mapping[str, Any] | None = None) -> str:
        """Render a question and these turns, or else its prompt. A refusal gives no text."""
        kept, self.form = self.form, form
        tools = [{"type": "function", "function": {"name": "listed", "description": "", "parameters": {}}}]
        variables = {"tools": tools if any(turn.calls for turn in turns) else None, **(switches or {})}
        messages, self.form = self.messages([Turn("user", _ASKED), *turns]), kept
        for each in (variables, variables | {"tools": None}):
            try:
                return self.render(messages, self._variables | each, prompt=not turns)
            except BadChat:
                continue
        return ""

    def _prints_system(self) -> bool:
        messages = self.messages([Turn("system", _SAID), Turn("user", _ASKED)])
        try:
            return _SAID in self.render(messages, self._variables | {"tools": None}, prompt=True)
        except BadChat:
            return not self._trial([], self.form)  # if it refuses every trial, the real chat will tell

    def _always_prompts(self) -> bool:
        """Look for the reply's header twice: the end of a turn alone may look like a generation prompt."""
        before, _, after = self._trial([Turn("assistant", _SAID)], self.form).partition(_SAID)
        header = before.partition(_ASKED)[2].rstrip()
        return bool(header) and after.rstrip() == header == self.generation_prompt.rstrip()

    def _find_form(self) -> None:
        def adopt(turns: list[Turn], wanted: Sequence[str], *changes: dict[str, Any]) -> bool:
            for form in (replace(self.form, **change) for change in ({}, *changes)):
                text = self._trial(turns, form)
                # The last test fails for arguments that are printed as a Python dict.
                if all(each in text for each in wanted) and "{'key'" not in text:
                    self.form = form
                    return True
            return False

        answer, call = Turn("assistant", _SAID), Turn("assistant", "", calls=(_CALL,))
        adopt([answer], [_ASKED, _SAID], {"text_as_parts": True})
        layouts = (
            {"call_layout": layout, "arguments_as_text": as_text}
            for layout in ("nested", "flat", "function_call")
            for as_text in (False, True)
        )
        if not adopt([call], ["trial_tool", "v7"], *layouts):
            # A template that refuses the trial may still take real calls.
            drops = "tool_calls" not in self._source or bool(self._trial([call], self.form))
            self.form = replace(self.form, calls_as_text=drops)
        result = Turn("tool", "Trial result", others={"tool_call_id": _CALL["id"]})
        roles = ({"tool_role": role} for role in ("ipython", "observation", "function", "tool_response"))
        adopt([call, result, answer], [result.content], *roles)

    def _find_reasoning(self, keep_history: bool) -> None:
        names = sorted(filter(_SWITCH.search, self._names))
        options = [{}, *({name: value} for name in names for value in _SWITCH_VALUES)]
        turn = Turn("assistant", _SAID, _THOUGHT)

        def showing(shown: Turn, form: Form) -> list[dict[str, Any]]:
            return [each for each in options if _THOUGHT in self._trial([shown], form, each)]

        # Some templates print reasoning only before a tool call.
        working = showing(turn, self.form) or showing(turn._replace(content="", calls=(_CALL,)), self.form)
        for field in sorted({*_REASONING_FIELD.findall(self._source)} - {*REASONING_COLUMNS}):
            if not working and (
                working := showing(turn, own := replace(self.form, reasoning_fields=(field,)))
            ):
                self.form = own
        if not working and (working := showing(turn, inline := replace(self.form, reasoning_inline=True))):
            self.form = inline
        # Prefer a switch under which the generation prompt leaves room for reasoning.
        fitting = (
            each
            for each in working
            if self._trial([turn], self.form, each).startswith(self._trial([], self.form, each))
        )
        self.switches = next(fitting, working[0] if working else {})
        text = self._trial([turn], self.form, self.switches)
        if _THOUGHT in text and not self.form.reasoning_inline:
            tagged = Turn("assistant", f"<think>{_THOUGHT}</think>{_SAID}")
            kept = self._trial([tagged], self.form, self.switches)
            opens = _THOUGHT not in kept or kept.count("</think>") != text.count("</think>")
            self.form = replace(self.form, inline_to_field=opens)
        if keep_history:
            chat = [turn, Turn("user", "Go on"), Turn("assistant", "Done", "More")]
            widened = (each | self.switches for each in options)
            keeping = (each for each in widened if _THOUGHT in self._trial(chat, self.form, each))
            self.switches = next(keeping, self.switches)


def unused_columns(names: list[str]) -> BadChat:
    return BadChat(
        f"the sample would lack the text in {quoted(names)}. Move it into the chat, "
        f"or pass {ignoring(names)} to leave it out"
    )


def _without_system_role(turns: Sequence[Turn]) -> list[Turn]:
    """Put the text of the opening system turns before that of the first user turn."""
    count = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
    joins = count < len(turns) and turns[count].role == "user"
    opening = turns[: count + joins]
    text = "\n\n".join(turn.content for turn in opening if turn.content)
    first = opening[-1]._replace(role="user", content=text, trained=all(turn.trained for turn in opening))
    return [first, *turns[count + joins :]]


def _has_reasoning(turn: Turn) -> bool:
    """Tell whether a reply reasons. Empty <think> tags mark one that does not."""
    thought = turn.content.rpartition("</think>")[0].replace("<think>", "")
    return turn.role == "assistant" and bool(turn.reasoning or thought.strip())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_text(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
