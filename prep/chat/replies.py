"""Finds the text that a model generates for one assistant turn: from its prompt to the token that stops it."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from prep.chat.template import Message, Template
from prep.chat.turns import BadChat, Chat, Turn
from prep.core.untrusted import printable
from prep.text.prose import texts_in

MARKUP = re.compile(r"(</?think>|/(?:no_?)?think\b)")
"""Templates act on these and may remove them."""
_PROSE = re.compile(r"[^\W\d_]\W?\s+\W?[^\W\d_]|[^\W\x00-\x7f]")
"""Two words, or a letter outside ASCII, since some scripts have no spaces."""
_REMEDY = "; remove it, or pass a chat_template that prints it"


def dropped(field: str, at: int | None = None) -> BadChat:
    where = f"the row's {field}" if at is None else f"the {field} of turn {at}"
    return BadChat(f"the chat template drops {where}{_REMEDY}")


def pieces(text: str) -> list[str]:
    """Return the stretches of a text that a template must keep."""
    parts = MARKUP.split(text)[::2] if "think" in text else [text]
    return [core for piece in parts if (core := piece.strip())]


def locate(piece: str, text: str) -> tuple[int, int] | None:
    """Return the span of a piece in a text, as it is, escaped as JSON, or with other white space."""
    if (at := text.find(piece)) >= 0:
        return at, at + len(piece)
    for escaped in (json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1], repr(piece)[1:-1]):
        if (at := text.find(escaped)) >= 0:
            return at, at + len(escaped)
    found = re.search(r"\s+".join(map(re.escape, piece.split())), text)
    return found.span() if found else None


def check_turn(turn: Turn, at: int, text: str) -> tuple[int, int]:
    """Return the span of the turn's last piece in the text, or raise BadChat for a field that is missing.

    Each piece needs a place of its own: a reply that names a tool does not show that its call was printed.
    """
    is_plain = not (turn.calls or turn.reasoning or turn.unknown or "think" in turn.content)
    if is_plain and (start := text.find(core := turn.content.strip())) >= 0:
        return start, start + len(core)
    if turn.calls and turn.written_call and turn.written_call.strip() in text:
        turn = turn._replace(content=turn.written_call, calls=())
    thought, tag, answer = turn.content.rpartition("</think>")
    fields = [
        ("reasoning", "" if turn.reasoning.strip() in thought else turn.reasoning),
        ("reasoning in <think> tags", thought + tag),
        ("content", answer),
    ]
    for function in (call["function"] for call in turn.calls):
        fields += [("tool_calls", leaf) for leaf in (function["name"], *_leaves(function["arguments"]))]
    for name in turn.unknown:
        fields += [(f"`{printable(name[:40])}`", leaf) for leaf in _prose(turn.others[name])]
    wanted = [(field, piece) for field, value in fields for piece in pieces(value)]
    last = (0, 0)
    for number, (field, piece) in enumerate(sorted(wanted, key=lambda each: -len(each[1])), 1):
        if not (span := locate(piece, text)):
            raise dropped(field, at)
        last = max(last, span, key=lambda each: each[1])
        if number < len(wanted):
            text = text[: span[0]] + "\0" * (span[1] - span[0]) + text[span[1] :]
    return last


def check_tools(tools: list[dict[str, Any]], text: str) -> None:
    for function in (tool["function"] for tool in tools):
        if isinstance(function, dict) and not locate(str(function.get("name", "")), text):
            raise dropped("tools")


def check_variables(variables: dict[str, Any], text: str) -> None:
    for name, value in variables.items():
        if name != "tools" and not all(locate(each, text) for each in texts_in(name, value)):
            raise BadChat(
                f"the chat template does not print the row's `{printable(name[:40])}`; "
                "name it in dataset.ignore (as `chat_template_kwargs.NAME` if it is one of them), "
                "or pass a chat_template that prints it"
            )


def _prose(value: Any) -> list[str]:
    return list(filter(_PROSE.search, _leaves(value)))


def _leaves(value: Any) -> Iterator[str]:
    """Yield the keys, strings and integers of a call's arguments. Templates spell other values in many ways."""
    if isinstance(value, dict | list):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif type(value) in (str, int):
        yield str(value)


_MARK = "qzxmarkxzq"
"""A word that no chat holds, put into a turn to see where the template prints it."""
_OPEN_MARKER = re.compile(r"<[^\s<>]*\Z")


class Stops:
    """The tokens that stop generation. The first is added to a reply that the template leaves open."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        either = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        self.pattern, self.run = re.compile(either), re.compile(rf"(?:\s|{either})*")

    def without_last(self, text: str) -> str:
        """Remove the stop token at the end of a text."""
        return text[: -max(len(token) for token in self.tokens if text.endswith(token))]

    def end_in(self, earlier: str, text: str, limit: int) -> int | None:
        """Return where an earlier reply ends in `text`, if that begins with it and its history, before `limit`.

        Some templates close the last reply with one stop token and earlier ones with another.
        """
        opened = self.without_last(earlier)
        stop = self.pattern.match(text, len(opened), limit) if text.startswith(opened) else None
        return stop.end() if stop else None


class Reply(NamedTuple):
    text: str
    """The chat up to and including the reply. Only white space and stop tokens follow `end`."""
    start: int
    end: int
    unused_prompt: str
    """What the generation prompt has after `start`, such as a reasoning block that the turn lacks."""


class Replies:
    """The replies of one chat."""

    def __init__(self, template: Template, stops: Stops, chat: Chat) -> None:
        self._template, self.stops, self._chat, self._turns = template, stops, chat, chat.turns
        self._messages, self._variables = template.messages(chat.turns), template.variables(chat)

    def whole_text(self) -> str:
        return self._render(self._messages)

    def reply(self, at: int) -> Reply:
        """Render turn `at` after the turns before it."""
        before = self._messages[:at]
        prompt, text = self._render(before, True), self._render([*before, self._messages[at]])
        start = len(prompt)
        if not text.startswith(prompt):
            text, start = self._join(at, before, prompt, text)
        self.check_prompt(at, prompt)
        last, searched = check_turn(self._turns[at], at, text[start:])
        if stop := self.stops.pattern.search(text, start + searched):
            end = stop.end()
            if not self.stops.run.fullmatch(text, end):
                text = text[:end]
        else:
            opening = self._template.generation_prompt
            if opening.strip() and self._template.always_prompts and text.endswith(opening, start + searched):
                text = text.removesuffix(opening)
            text = self._closed(at, before, text, text[start + last :].rstrip())
            end = len(text)
        return Reply(text, start, end, prompt[start:])

    def check_context_is_printed(self, at: int) -> None:
        """Check the tools, the variables, and the turns before `at` that have no reply of their own.

        They are marked first, since a short text or a tool's name may occur by chance.
        """
        context = [n for n, turn in enumerate(self._turns[:at]) if _is_context(turn) and pieces(turn.content)]
        messages = self._messages[:at]
        for number in context:
            messages[number] = self._marked(number, f"{number}{_MARK}")
        prompt = self._prompt_with_checked_tools(messages)
        check_variables(self._chat.variables, prompt)
        printed = set(re.findall(f"{_MARK}([0-9]+)(?={_MARK})", prompt))
        for number in context:
            if str(number) not in printed:
                raise dropped(f"content ({self._turns[number].role})", number)

    def check_trailing_turns(self, at: int, text: str) -> None:
        for number in range(at + 1, len(self._turns)):
            if self._turns[number].role != "assistant":
                check_turn(self._turns[number], number, text)

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        return self._template.render(messages, self._variables, prompt)

    def _prompt_with_checked_tools(self, messages: list[Message]) -> str:
        if not self._chat.tools:
            return self._render(messages, True)
        tools = list(map(_marked_tool, self._chat.tools))
        try:
            prompt = self._template.render(messages, self._variables | {"tools": tools}, True)
        except BadChat:  # it may look up the tool of each call
            return self._render(messages, True)
        check_tools(tools, prompt)
        return prompt

    def _marked(self, at: int, label: str = "") -> Message:
        """Return a turn's message with a mark at the end of its text."""
        turn = self._turns[at]
        core = turn.content.rstrip()
        content = core + _MARK + label + turn.content[len(core) :]
        return self._template.messages([turn._replace(content=content, written_call="")])[0]

    def check_prompt(self, at: int, prompt: str) -> None:
        """Check the tools, the system prompt and the turns since the last reply."""
        if self._chat.tools:
            check_tools(self._chat.tools, prompt)
        if self._turns[0].role == "system":
            check_turn(self._turns[0], 0, prompt)
        for number in reversed(range(at)):
            if self._turns[number].role == "assistant":
                break
            check_turn(self._turns[number], number, prompt)

    def _join(self, at: int, before: list[Message], prompt: str, text: str) -> tuple[str, int]:
        """Return the text and the reply's start when the prompt is not a prefix of the finished turn.

        The prompt may open a block that the turn lacks. Or the template prints the history in another way once
        the turn follows, as when it moves the system prompt. The prompt's version is what the model will see.
        """
        marked = [*before[:-1], self._marked(at - 1)]
        renders = (
            self._render(marked, True),
            self._render([*marked, self._messages[at]]),
            self._render(marked),
        )
        prompt_tail, tail, closing = (each.rpartition(_MARK)[2] for each in renders)
        fits = prompt.endswith(prompt_tail) and text.endswith(tail) and _MARK in renders[0]
        if not (fits or self._turns[at - 1].content.strip()):  # an empty turn may be printed in another way
            size = len(shared_prefix(prompt, text, self._render(before)))
            prompt_tail, tail, closing = prompt[size:], text[size:], self._render(before)[size:]
        shared = len(shared_prefix(prompt_tail, tail))
        closed = _OPEN_MARKER.sub("", shared_prefix(prompt_tail, closing)).rstrip()
        if not (prompt.endswith(prompt_tail) and text.endswith(tail) and tail.startswith(closed)):
            raise BadChat(
                f"the template rewrites the history once turn {at} follows, so that turn cannot be masked"
            )
        if marker := _OPEN_MARKER.search(tail, len(closed), shared):  # two markers that begin alike
            shared = marker.start()
        turn = self._turns[at]
        for opening in (turn.reasoning.strip(), turn.content.strip()):  # it may begin like the prompt's end
            if (
                opening
                and len(closed) <= (found := tail.rfind(opening)) < shared
                and not locate(opening, prompt_tail)
            ):
                shared = found
        head = prompt[: len(prompt) - len(prompt_tail)]
        return head + tail, len(head) + shared

    def _closed(self, at: int, before: list[Message], text: str, ending: str) -> str:
        """Add a stop token to a reply that has none: the one that opens the next turn, or else the EOS."""
        turn, following = self._turns[at], self._turns[at + 1 : at + 2]
        next_turn = Turn("user", _MARK)
        if turn.calls or (following and following[0].role == "tool"):
            call_id = turn.calls[0].get("id") if turn.calls else None
            next_turn = Turn("tool", _MARK, others={"tool_call_id": call_id} if call_id else {})
        try:
            longer = self._render([*before, self._messages[at], *self._template.messages([next_turn])])
        except BadChat:
            longer = ""
        longer = longer.rpartition(_MARK)[0]
        for stop in reversed(list(self.stops.pattern.finditer(longer))[-2:]):
            head = longer[: stop.start()].rstrip()
            if head.endswith(ending):
                return text.rstrip() + longer[len(head) : stop.end()]
        return text + self.stops.tokens[0]


def shared_prefix(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _marked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not (isinstance(function := tool["function"], dict) and isinstance(function.get("name"), str)):
        return tool
    return tool | {"function": function | {"name": function["name"] + _MARK}}


def _is_context(turn: Turn) -> bool:
    return turn.role != "assistant" or not (turn.trained or turn.calls)
