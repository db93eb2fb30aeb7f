"""Finds earlier replies in the text of a later one, which saves rendering the chat again for each of them.

A short trial chat with turns of the same kinds shows what opens a reply, and whether the template leaves the reply
before it unchanged. The real text must then hold every turn where the trial says. A reply that is not found in
this way is rendered by itself.
"""

import functools
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from prep.chat.replies import Replies, Reply, Stops, check_turn, pieces
from prep.chat.template import Template
from prep.chat.turns import BadChat, Chat, Turn

_WORD = "qzxtrialq"
"""Stands for every text, name and id. Mistral's ids must have nine letters."""
_CALL = {"type": "function", "function": {"name": _WORD, "arguments": {_WORD: _WORD}}}
_CALLS = {False: _CALL, True: {"id": _WORD, **_CALL}}
_PARAMETERS = {"type": "object", "properties": {}}
_TOOLS = [{"type": "function", "function": {"name": _WORD, "description": _WORD, "parameters": _PARAMETERS}}]
_TRIALS = 4096

_Kind = tuple[str, str, str, tuple[bool, ...], str, tuple[str, ...], bytes]
"""A turn without its texts: role, content, reasoning, which calls have ids, written call, fields, unknown values."""


class _Trial(NamedTuple):
    header: str
    """The end of the reply's prompt, after the last text in it."""
    opening: str
    """The start of the reply, before the first text in it."""
    inside: int
    """The stop tokens in the reply."""
    between: int
    """Those since the start of the reply before it. 0 if that reply or its history is now rewritten."""
    turns_before: int


class History:
    """Threads may share it. A result depends on the chat alone, and not on which trials are cached."""

    def __init__(self, template: Template, stops: Stops) -> None:
        self._template, self._stops = template, stops
        self._trial = functools.lru_cache(_TRIALS)(self._try)

    def trials(self, chat: Chat, numbers: list[int]) -> list[_Trial | None]:
        """Return a trial for each of a chat's replies, whose turns have these numbers."""
        kinds, found = tuple(map(self._kind, chat.turns)), list[_Trial | None]()
        variables = pickle.dumps(self._template.variables(chat) | {"tools": bool(chat.tools)})
        # How a template writes a reply may depend on whether it reasons, and on whether a question has followed.
        head, previous, older = kinds[: numbers[0]], kinds[:0], dict[tuple[bool, bool], tuple[_Kind, ...]]()
        for at, end in zip(numbers, [*numbers[1:], len(kinds)], strict=True):
            before = sum(older.values(), head) + previous
            found.append(self._trial((*before, kinds[at]), len(previous), variables))
            if previous:
                _, content, reasoning, *_ = previous[0]
                sort = bool(reasoning or "think>" in content), any(kind[0] == "user" for kind in previous)
                older.pop(sort, None)
                older[sort] = previous
            previous = kinds[at:end]
        return found

    def earlier(
        self, turns: list[Turn], numbers: list[int], trials: list[_Trial | None], last: Reply
    ) -> Iterator[tuple[int, tuple[int, int]]]:
        """Yield the number and span of each reply before the last of `numbers`, backwards, while they are found."""
        text, start, later, at = last.text, last.start, trials[len(numbers) - 1], numbers[-1]
        if not (later and text.endswith(later.header, 0, start) and _opens(turns[at], later, text, start)):
            return
        stops = list(self._stops.pattern.finditer(text, 0, start)) if later.between else []
        for place in reversed(range(len(numbers) - 1)):
            if not (
                0 < later.between <= len(stops) and (own := trials[place]) and own.inside <= later.between
            ):
                return
            following, limit, at = range(numbers[place] + 1, at), start, numbers[place]
            first, last_stop = stops[-later.between], stops[own.inside - later.between - 1]
            del stops[-later.between :]
            found = text.rfind(own.header + own.opening, 0, first.start() + len(own.opening))
            start, end = found + len(own.header), last_stop.end()
            if found < 0 or (stops and start < stops[-1].end()) or not _opens(turns[at], own, text, start):
                return
            # A header that is only quoted in a turn fails here, since that turn does not follow it whole.
            try:
                searched = check_turn(turns[at], at, text[start:end])[1]
                for each in following:
                    check_turn(turns[each], each, text[end:limit])
            except BadChat:
                return
            if not (stop := self._stops.pattern.search(text, start + searched)) or stop.end() != end:
                return
            yield at, (start, end)
            later = own

    def _kind(self, turn: Turn) -> _Kind:
        role, content, reasoning, _, calls, written, others, unknown = turn
        with_slots = self._template.with_slots
        return (
            role,
            with_slots(content, _word),
            reasoning and with_slots(reasoning, _word),
            tuple("id" in call for call in calls) if calls else (),
            written and with_slots(written, _word),
            tuple(others),
            pickle.dumps({name: others[name] for name in unknown}) if unknown else b"",
        )

    def _try(self, kinds: tuple[_Kind, ...], since_previous: int, variables: bytes) -> _Trial | None:
        given, at = pickle.loads(variables), len(kinds) - 1
        chat = Chat(list(map(_stand_in, kinds)), _TOOLS if given.pop("tools") else None, given)
        replies, stops_in = Replies(self._template, self._stops, chat), self._stops.pattern.findall
        done, between = None, 0
        with suppress(BadChat):  # the real chat will say why
            text, start, end, _ = replies.reply(at)
            if since_previous:
                previous = replies.reply(at - since_previous)
                done = self._stops.end_in(previous.text[: previous.end], text, start)
                between = len(stops_in(text, previous.start, start)) if done else 0
            if (header := text[done:start].rpartition(_WORD)[2]).strip():
                opening = self._stops.without_last(text[:end])[start:].partition(_WORD)[0]
                return _Trial(header, opening, len(stops_in(text, start, end)), between, at)
        return None


def _opens(turn: Turn, trial: _Trial, text: str, start: int) -> bool:
    """Tell whether a reply's first text follows its opening at once."""
    fields = turn.reasoning, turn.content, turn.written_call
    firsts = [piece[:16] for field in fields if field for piece in pieces(field)]
    for call in turn.calls[:1]:
        firsts += call["function"]["name"], str(call.get("id"))
    firsts = [*(firsts or [""]), *map(str, turn.others.values())]
    return text.startswith(tuple(trial.opening + first for first in firsts), start)


def _word(text: str) -> str:
    return _WORD


def _stand_in(kind: _Kind) -> Turn:
    role, content, reasoning, calls, written, others, unknown = kind
    values = pickle.loads(unknown) if unknown else {}
    fields = dict.fromkeys(others, _WORD) | values
    return Turn(
        role,
        content,
        reasoning,
        True,
        tuple(_CALLS[has_id] for has_id in calls),
        written,
        fields,
        tuple(values),
    )
