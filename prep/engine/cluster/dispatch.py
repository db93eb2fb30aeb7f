"""Keeps a cluster's workers busy, and issues late tasks again. Each task costs the same at any size of cluster."""

import queue
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from prep.engine.cluster.worker import TaskCall, TaskReply

T = TypeVar("T")

TASK_SECONDS = 4.0
"""Units are grouped into tasks of about this length, which is what a lost node costs."""
LATE_SECONDS, FIRST_LATE_SECONDS = 15.0, 60.0
"""The least patience with a task, and that before any task of its phase has ended."""
_MOST_ATTEMPTS = 4
_LOOK_SECONDS = 1.0

Cancel = Callable[[], None]


class Nodes(Protocol):
    def slots(self) -> int:
        """Count the tasks that can run at once."""

    def names(self) -> list[str]:
        """List the nodes that can run one."""

    def submit(self, work: TaskCall, node: str | None, on_end: Callable[[TaskReply], None]) -> Cancel:
        """Start a task, if possible on this node. `on_end` is called on any thread."""


@dataclass(eq=False)
class Ticket:
    """A task that the driver has issued."""

    work: TaskCall
    started: float = field(default_factory=time.monotonic)
    attempts: list[Cancel] = field(default_factory=list)
    reply: TaskReply | None = None


class Dispatcher:
    """The tasks of one phase. The first attempt to end is the one that counts."""

    def __init__(self, nodes: Nodes, take: Callable[[TaskReply], None], idle: Callable[[], None]) -> None:
        """`take` is given each reply that counts, and `idle` is called about once a second."""
        self._nodes, self._take, self._idle = nodes, take, idle
        self._ended = queue.SimpleQueue[tuple[Ticket, TaskReply]]()
        self.open: dict[Ticket, None] = {}
        """The oldest first."""
        self.slots = nodes.slots()
        self._repeated: set[Ticket] = set()
        self._heard: dict[str, float] = {}
        self._longest, self._looked = 0.0, time.monotonic()
        self._done = self._seconds = 0.0

    @property
    def has_room(self) -> bool:
        """Tasks beyond the slots hide the driver's delay, and make a cluster that scales ask for nodes."""
        return len(self.open) < 2 * max(1, self.slots)

    def start(self, work: TaskCall) -> Ticket:
        self.open[ticket := Ticket(work)] = None
        self._attempt(ticket, None)
        return ticket

    def wait(self) -> Ticket:
        """Return the next task that ends."""
        while True:
            if time.monotonic() - self._looked >= _LOOK_SECONDS:
                self._look()
            try:
                ticket, reply = self._ended.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                continue
            if ticket in self.open:
                self._end(ticket, reply)
                return ticket

    def grouped(
        self, items: Iterable[T], size_of: Callable[[T], int], first: int, most: Callable[[], int]
    ) -> Iterator[list[T]]:
        """Group items into tasks: of the size `first` until one has ended, and then by their pace."""
        group, size = list[T](), 0
        for item in items:
            group.append(item)
            wanted = TASK_SECONDS * self._done / self._seconds if self._done and self._seconds else first
            if (size := size + size_of(item)) >= min(wanted, most()):
                yield group
                group, size = [], 0
        if group:
            yield group

    def close(self) -> None:
        for cancel in (cancel for ticket in self.open for cancel in ticket.attempts):
            cancel()
        self.open.clear()

    def _attempt(self, ticket: Ticket, node: str | None) -> None:
        ticket.attempts.append(
            self._nodes.submit(ticket.work, node, lambda reply: self._ended.put((ticket, reply)))
        )

    def _end(self, ticket: Ticket, reply: TaskReply) -> None:
        del self.open[ticket]
        ticket.reply, self._heard[reply.node] = reply, time.monotonic()
        if ticket in self._repeated:
            self._repeated.remove(ticket)
            for cancel in ticket.attempts:
                cancel()
        took = reply.seconds if len(ticket.attempts) > 1 else time.monotonic() - ticket.started
        self._longest = max(self._longest, took)
        ticket.attempts.clear()
        # Recent tasks weigh most, since the first ones also load a tokenizer or a model.
        self._done, self._seconds = self._done / 2 + ticket.work.size, self._seconds / 2 + reply.seconds
        self._take(reply)

    def _look(self) -> None:
        """Issue late tasks again. Ray takes minutes to give up on a frozen node."""
        now = self._looked = time.monotonic()
        self.slots = self._nodes.slots()
        self._idle()
        patience = max(LATE_SECONDS, 3 * self._longest) if self._longest else FIRST_LATE_SECONDS
        names: list[Any] = []
        for ticket in self.open:
            if now - ticket.started < patience:
                return
            count = len(ticket.attempts)
            is_due = count < _MOST_ATTEMPTS and now - ticket.started >= patience * 2 ** (count - 1)
            # The units may just be long, so few of them run twice at any time.
            if is_due and (ticket in self._repeated or len(self._repeated) <= self.slots // 8):
                names = names or sorted(self._nodes.names(), key=lambda name: -self._heard.get(name, 0))
                self._repeated.add(ticket)
                self._attempt(
                    ticket, names[(count + len(self._repeated) - 2) % len(names)] if names else None
                )
