"""The interface of a back end, which computes hidden states."""

from collections.abc import Callable, Generator, Iterable
from typing import Protocol

from prep.inference.arrow_dataset import Row
from prep.inference.payload import Payload

Accept = Callable[[Row, Payload], None]
"""Receives a row's states, whose metadata has SOURCE, on any thread. It raises BadPayload to have the row retried."""


class Backend(Protocol):
    def run(self, rows: Iterable[Row], accept: Accept) -> Generator[tuple[Row, str | None], None, None]:
        """Compute the rows and yield each once, in any order: with None if it was accepted, else with the error."""
