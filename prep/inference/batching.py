"""Groups rows into forward passes with little padding, computing shared prefixes only once."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from prep.inference.arrow_dataset import Row

PrefixGroup = list[Row]
"""A row, and then the rows that are prefixes of it. In a causal model they share its states."""

WINDOW = 512
"""How many rows are sorted by length at a time."""
_MIN_FILL = 0.85


def prefix_groups(rows: Sequence[Row]) -> list[PrefixGroup]:
    """Group each row with its prefixes, longest first. The samples of one chat usually form one group."""
    groups: list[PrefixGroup] = []
    # In this order a prefix comes right after the rows that extend it.
    for row in sorted(rows, key=lambda row: row.ids.tobytes(), reverse=True):
        if groups and np.array_equal(groups[-1][0].ids[: len(row.ids)], row.ids):
            groups[-1].append(row)
        else:
            groups.append([row])
    return sorted(groups, key=lambda group: -len(group[0].ids))


def take_batch(waiting: list[PrefixGroup], budget: int) -> list[PrefixGroup]:
    """Remove and return the next batch: at most `budget` tokens including padding, or else one row."""
    longest, count = len(waiting[0][0].ids), 1
    while count < min(len(waiting), budget // longest) and len(waiting[count][0].ids) >= _MIN_FILL * longest:
        count += 1
    batch, waiting[:count] = waiting[:count], []
    return batch


def windows(rows: Iterator[Row], size: int) -> Iterator[list[Row]]:
    while window := list(itertools.islice(rows, size)):
        yield window
