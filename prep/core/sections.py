"""What a task shows in its report, as plain data. Every string here is text, never markup."""

from collections.abc import Sequence
from dataclasses import dataclass

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""


@dataclass(frozen=True)
class Bars:
    """A histogram or bar chart with one bar per label, for up to a few thousand bars."""

    title: str
    labels: Sequence[str]
    values: Sequence[float]
    x_label: str = ""
    y_label: str = ""
    note: str = ""


@dataclass(frozen=True)
class Point:
    label: str
    x: float
    y: float
    low: float
    high: float
    """The ends of the interval around `y`."""


@dataclass(frozen=True)
class Scatter:
    title: str
    points: Sequence[Point]
    x_label: str
    y_label: str
    note: str = ""


@dataclass(frozen=True)
class Passage:
    caption: str
    spans: Sequence[tuple[str, bool]]
    """Runs of text, each with whether it is highlighted."""


@dataclass(frozen=True)
class Passages:
    title: str
    passages: Sequence[Passage]
    note: str = ""


Section = Table | Bars | Scatter | Passages
Figures = dict[str, str]
"""The main figures of an artifact, by label, formatted for people."""


def doubling_bars(title: str, counts: Sequence[int], x_label: str, y_label: str) -> Bars:
    """Build a histogram whose entry i counts the values from 2**i to 2**(i+1) - 1."""
    first = next((power for power, count in enumerate(counts) if count), 0)
    labels = [f"{2**power:,}–{2 ** (power + 1) - 1:,}" for power in range(first, len(counts))]
    return Bars(title, labels, counts[first:], x_label, y_label)
