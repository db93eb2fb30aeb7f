"""Turns a chat into passages: texts with the spans that are trained on. Each passage becomes one sample."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from prep.chat.history import History
from prep.chat.replies import Replies, Reply, Stops, locate, shared_prefix
from prep.chat.template import Template
from prep.chat.turns import BadChat, Chat, Turn

LONG_CHAT = 40
"""Chats of more turns seldom have the same shape."""


class MaskedText(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """In characters, and in order."""
    unused_prompt: str = ""
    """See `Reply`. Set only when each turn has its own passage."""


_Group = tuple[str, dict[int, tuple[int, int]]]
"""A text, and the span of each turn's reply in it."""


class Planner:
    """With `per_turn`, each reply has its own passage. Otherwise replies share one wherever they can."""

    def __init__(self, template: Template, stops: Stops, train_on: str, per_turn: bool) -> None:
        self.template, self._stops, self._train_on, self._per_turn = template, stops, train_on, per_turn
        self._history = History(template, stops)

    def passages(self, chat: Chat) -> list[MaskedText]:
        if self._per_turn:
            return [passage for _, passage in self.each_turn(chat)]
        if not (trained := self.trained_turns(chat)):
            return []
        replies = Replies(self.template, self._stops, chat)
        replies.check_context_is_printed(trained[-1])
        # With train_on=all, the turns that are context only must be found too, to be left out.
        wanted = (
            [at for at in _assistant_turns(chat) if at <= trained[-1]] if self._train_on == "all" else trained
        )
        found = self._by_history(replies, chat, wanted) if len(wanted) > 1 else None
        groups = _merged(self._stops, found or [_alone(at, replies.reply(at)) for at in wanted])
        if self._train_on == "all":
            return _all_but_context(replies, chat, groups)
        return [MaskedText(text, list(spans.values())) for text, spans in groups]

    def each_turn(self, chat: Chat) -> Iterator[tuple[int, MaskedText]]:
        """Yield each trained turn's number with its own passage, which is trained on to its very end."""
        if trained := self.trained_turns(chat):
            replies = Replies(self.template, self._stops, chat)
            replies.check_context_is_printed(trained[-1])
            for at in trained:
                reply = replies.reply(at)
                yield at, MaskedText(reply.text, [(reply.start, len(reply.text))], reply.unused_prompt)

    def prompt(self, chat: Chat) -> MaskedText:
        """Return the text from which a model would go on."""
        text = self.template.render(self.template.messages(chat.turns), self.template.variables(chat), True)
        return MaskedText(text, [(0, len(text))])

    def trained_turns(self, chat: Chat) -> list[int]:
        trained = [at for at in _assistant_turns(chat) if chat.turns[at].trained]
        return trained[-1:] if self._train_on == "last" else trained

    def _by_history(self, replies: Replies, chat: Chat, wanted: list[int]) -> list[_Group] | None:
        """Render the last reply and find earlier ones in its text, and so on for those that are left.

        Return None for a chat that is bad, or for which the trials do not hold.
        """
        numbers, left, groups = _assistant_turns(chat), list(wanted), list[_Group]()
        trials = self._history.trials(chat, numbers)
        opening = 0 if chat.turns[0].role == "assistant" else numbers[0]
        with suppress(BadChat):
            while left:
                text, spans = _alone(last := left.pop(), reply := replies.reply(last))
                place = numbers.index(last)
                earlier = self._history.earlier(chat.turns, numbers[: place + 1], trials, reply)
                while left and (found := next(earlier, None)):
                    if found[0] == left[-1]:
                        spans[left.pop()] = found[1]
                first, trial = min(spans), trials[place]
                # The trials vouch neither for what lies beyond their reach, nor for a reply that was not found.
                is_whole = trial and trial.turns_before == last and first == opening
                if first != last and is_whole:
                    replies.check_prompt(first, text[: spans[first][0]])
                elif first != last:
                    own = replies.reply(first)
                    end = self._stops.end_in(own.text[: own.end], text, reply.start)
                    if spans[first] != (own.start, end):
                        return None
                groups.append((text, dict(reversed(spans.items()))))
            return groups[::-1]
        return None


def _alone(at: int, reply: Reply) -> _Group:
    return reply.text, {at: (reply.start, reply.end)}


def _assistant_turns(chat: Chat) -> list[int]:
    # An assistant turn that opens a chat has no prompt, so it is context only.
    return [at for at, turn in enumerate(chat.turns) if at and turn.role == "assistant"]


def _merged(stops: Stops, found: list[_Group]) -> list[_Group]:
    """Put each group into the text of the next one if that begins with it, so that every context is exact."""
    groups: list[_Group] = []
    for text, spans in found:
        while groups:
            earlier_text, earlier = groups[-1]
            last = next(reversed(earlier))
            start, end = earlier[last]
            if (end_here := stops.end_in(earlier_text[:end], text, next(iter(spans.values()))[0])) is None:
                break
            spans = groups.pop()[1] | {last: (start, end_here)} | spans
        groups.append((text, spans))
    return groups


def _all_but_context(replies: Replies, chat: Chat, groups: list[_Group]) -> list[MaskedText]:
    """Train on every token but those of context turns, and those that an earlier passage has trained."""
    passages, previous = [], ""
    for text, spans in groups:
        last = next(reversed(spans))
        if spans is groups[-1][1] and all(turn.role != "assistant" for turn in chat.turns[last + 1 :]):
            whole = replies.whole_text()
            if last + 1 < len(chat.turns) and whole.startswith(text[: spans[last][1]]):
                replies.check_trailing_turns(last, whole)
                text = whole
        first = spans[next(iter(spans))][0]
        # A context turn that has another form in this text cannot be found in it, so no history is trained.
        has_context = any(not t.trained and t.role == "assistant" for t in chat.turns[: next(iter(spans))])
        start = first if previous and has_context else min(first, len(shared_prefix(previous, text)))
        muted = [span for at, span in spans.items() if not chat.turns[at].trained]
        muted += _muted_inputs(chat, text, spans, replies.stops)
        edges = [start, *(max(start, edge) for span in sorted(muted) for edge in span), len(text)]
        if kept := [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]:
            passages.append(MaskedText(text, kept))
        previous = text
    return passages


def _muted_inputs(
    chat: Chat, text: str, replies: dict[int, tuple[int, int]], stops: Stops
) -> Iterator[tuple[int, int]]:
    """Yield the text, with its stop token, of each system, user or tool turn that is context only."""
    if all(turn.trained or turn.role == "assistant" for turn in chat.turns):
        return
    end, last = len(text), max(replies)
    has_trailing = not stops.run.fullmatch(text, replies[last][1])
    for at in reversed(range(len(chat.turns) if has_trailing else last + 1)):
        turn, core = chat.turns[at], chat.turns[at].content.strip()
        if at in replies:
            end = replies[at][0]
        elif core and turn.role != "assistant":
            floor = next((replies[each][1] for each in reversed(range(at)) if each in replies), 0)
            if (span := _find_text(core, text, floor, end, stops)) and not turn.trained:
                yield span
            end = span[0] if span and turn.role != "system" else end


def _find_text(core: str, text: str, start: int, end: int, stops: Stops) -> tuple[int, int] | None:
    """Return the span of a turn's text between two offsets. One that a stop token closes is preferred."""
    closed = list(re.compile(rf"{re.escape(core)}\s*(?:{stops.pattern.pattern})").finditer(text, start, end))
    if closed:
        return closed[-1].span()
    span = locate(core, text[start:end])
    return span and (start + span[0], start + span[1])


_OPEN, _CLOSE = "\U0010fffb", "\U0010fffc"
_SLOT = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")
_SHAPES, _LONG_TEXT = 2048, 1 << 21

_Shape = Sequence[tuple[str, str, str, bool]]


class _Pattern(NamedTuple):
    """A text with slots."""

    fixed: list[str]
    pick: Callable[[list[str]], Sequence[str]]
    """Takes the pieces of the text from a chat's texts, followed by `fixed`."""
    edges: list[int]
    """Those of its spans, counted in pieces."""

    @classmethod
    def of(cls, text: str, spans: Sequence[tuple[int, int]], slots: int) -> "_Pattern | None":
        """Return None if a span ends inside a slot."""
        fixed, order, edges = [""], [slots], []
        for start, end in itertools.pairwise([0, *itertools.chain(*spans), len(text)]):
            for at, piece in enumerate(_SLOT.split(text[start:end])):
                order.append(int(piece) if at % 2 else slots + len(fixed))
                fixed += [] if at % 2 else [piece]
            edges.append(len(order) - 1)
        if any(_OPEN in each or _CLOSE in each for each in fixed):
            return None
        return cls(fixed, operator.itemgetter(*order), edges[:-1])

    def filled(self, texts: list[str]) -> tuple[str, list[tuple[int, int]]]:
        pieces = self.pick(texts + self.fixed)
        ends = list(itertools.accumulate(map(len, pieces)))
        edges = map(ends.__getitem__, self.edges)
        return "".join(pieces), list(zip(edges, edges, strict=True))


class _ShapePlan(NamedTuple):
    whole: _Pattern
    passages: list[tuple[_Pattern, str]]
    """Each with its unused prompt."""


class ShapeCache:
    """Plans a chat with one render, by reusing the plan of earlier chats of the same shape. Threads may share it.

    A shape is a chat with a slot in place of each text. Its plan is used for a chat only if the template's
    real output equals the shape's output with the slots filled.
    """

    def __init__(self, planner: Planner) -> None:
        self.planner, self._template = planner, planner.template
        self._plan = functools.lru_cache(_SHAPES)(self._plan_shape)

    def passages(self, chat: Chat) -> list[MaskedText]:
        texts, shape, with_slots = list[str](), [], self._template.with_slots

        def slot(text: str) -> str:
            texts.append(text)
            return f"{_OPEN}{len(texts) - 1}{_CLOSE}"

        if chat.tools or chat.variables or len(chat.turns) > LONG_CHAT:
            return self.planner.passages(chat)
        for role, content, reasoning, trained, calls, written_call, others, _ in chat.turns:
            if calls or written_call or others:
                return self.planner.passages(chat)
            shape.append(
                (role, with_slots(content, slot), reasoning and with_slots(reasoning, slot), trained)
            )
        plan = self._plan(tuple(shape))
        trial = _shortened(shape, texts) if max(map(len, texts), default=0) > _LONG_TEXT else (chat, texts)
        if not plan or not self._fits(plan, *trial):
            return self.planner.passages(chat)
        return [MaskedText(*pattern.filled(texts), unused) for pattern, unused in plan.passages]

    def _fits(self, plan: _ShapePlan, chat: Chat, texts: list[str]) -> bool:
        try:
            return self._render(chat) == "".join(plan.whole.pick(texts + plan.whole.fixed))
        except BadChat:
            return False

    def _render(self, chat: Chat) -> str:
        return self._template.render(self._template.messages(chat.turns), self._template.variables(chat))

    def _plan_shape(self, shape: _Shape) -> _ShapePlan | None:
        chat = Chat([Turn(*turn) for turn in shape], None, {})
        try:
            passages, whole = self.planner.passages(chat), self._render(chat)
        except BadChat:  # the real chat will say why
            return None
        slots = sum(len(_SLOT.findall(turn.content + turn.reasoning)) for turn in chat.turns)
        planned = [
            (pattern, unused)
            for text, spans, unused in passages
            if (pattern := _Pattern.of(text, spans, slots)) and _OPEN not in unused and _CLOSE not in unused
        ]
        all_turns = _Pattern.of(whole, [], slots)
        return _ShapePlan(all_turns, planned) if all_turns and len(planned) == len(passages) else None


def _shortened(shape: _Shape, texts: list[str]) -> tuple[Chat, list[str]]:
    """Return a chat and its texts without the middle of a huge one, of which Jinja would hold three copies."""
    half = _LONG_TEXT // 2
    texts = [text[:half] + text[-half:] if len(text) > _LONG_TEXT else text for text in texts]
    filled = functools.partial(_SLOT.sub, lambda slot: texts[int(slot[1])])
    turns = [
        Turn(role, filled(content), filled(reasoning), trained) for role, content, reasoning, trained in shape
    ]
    return Chat(turns, None, {}), texts
