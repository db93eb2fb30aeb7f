"""Turns a generator of Maps, whose number depends on the data, into a plan's fixed list of phases."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prep.engine.phases import Map, Phase
from prep.engine.stage import Stage


def in_turn(
    maps: Callable[[Stage], Iterator[Map[Any]]], most: int
) -> list[Callable[[Sequence[Stage]], Phase]]:
    """Return phases that each take the next Map. Those after the last are empty, and cost nothing."""
    begun = functools.cache(lambda stage: (maps(stage), list[Map[Any]]()))

    def phase(number: int, stages: Sequence[Stage]) -> Phase:
        coming, made = begun(stages[0])
        made += itertools.islice(coming, max(0, number + 1 - len(made)))
        assert len(made) <= most, "the plan has too few phases"
        return made[number] if number < len(made) else Map(tuple, total=0)

    return [functools.partial(phase, number) for number in range(most + 1)]
