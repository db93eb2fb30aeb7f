"""Bounds the depth of the JSON that prep reads, since whatever copies, prints or stores it recurses."""

import itertools
from typing import Any

NESTING = 64


def check_nesting(value: Any) -> None:
    """Raises ValueError, as the JSON parser does for other faults."""
    level = [value]
    for _ in range(NESTING + 1):
        inside = [
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        ]
        if not inside:
            return
        level = list(itertools.chain.from_iterable(inside))
    raise ValueError(f"nested more than {NESTING} deep")
