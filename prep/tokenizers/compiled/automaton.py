"""Turns a parsed pattern into a finite automaton that finds the match a backtracking engine would find."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prep.core.arrays import Array
from prep.tokenizers.compiled.regex import Chain, Char, Choice, Node, Peek, Star
from prep.tokenizers.tokenizer import Unsupported

DEAD, START = 0, 1
END = 0
"""The column for the end of the text. Column n + 1 is for the characters of class n."""
_MATCH = 0
_MAX_STATES = 2000


class Automaton(NamedTuple):
    """Two tables with a row for each state and a column for each class of the next character."""

    moves: Array
    accepts: Array
    """Whether a match ends before that character. The last one before the dead state is the match."""


class Program:
    """A pattern as numbered instructions, each with the instructions that may follow it in order of priority."""

    def __init__(self, tree: Node) -> None:
        self._tests: list[Char | Peek | None] = [None]
        self._next: list[list[int]] = [[]]
        self._first = self._add(tree, _MATCH)
        self.sets = sorted({test.members for test in self._tests if test})

    def automaton(self, classes: Sequence[frozenset[str]]) -> Automaton:
        """Build the tables. A class is given as the sets that its characters belong to."""
        states: list[tuple[int, ...]] = [(), (self._first,)]
        numbers = {state: number for number, state in enumerate(states)}
        moves, accepts = [], []
        for state in states:
            for sets in (None, *classes):
                following, matched = self._advance(state, sets)
                if following not in numbers:
                    numbers[following] = len(states)
                    states.append(following)
                moves.append(numbers[following])
                accepts.append(matched)
            if len(states) > _MAX_STATES:
                raise Unsupported(f"a pattern of more than {_MAX_STATES:,} states")
        return Automaton(np.reshape(moves, (len(states), -1)), np.reshape(accepts, (len(states), -1)))

    def _advance(self, state: tuple[int, ...], sets: frozenset[str] | None) -> tuple[tuple[int, ...], bool]:
        """Follow all alternatives over one character. A match drops those of lower priority."""
        following: dict[int, None] = {}
        stack, seen = list(reversed(state)), set()
        while stack:
            if (at := stack.pop()) == _MATCH:
                return tuple(following), True
            if at in seen:
                continue
            seen.add(at)
            test = self._tests[at]
            if isinstance(test, Char):
                if sets and test.members in sets:
                    following[self._next[at][0]] = None
            elif test is None or (test.at_end if sets is None else (test.members in sets) == test.inside):
                stack.extend(reversed(self._next[at]))
        return tuple(following), False

    def _add(self, node: Node, then: int) -> int:
        match node:
            case Chain(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case Choice(options):
                return self._instruction(None, [self._add(option, then) for option in options])
            case Star(body):
                loop = self._instruction(None, [])
                self._next[loop] = [self._add(body, loop), then]
                return loop
        return self._instruction(node, [then])

    def _instruction(self, test: Char | Peek | None, following: list[int]) -> int:
        if len(self._tests) > 10 * _MAX_STATES:
            raise Unsupported(f"a pattern of more than {_MAX_STATES:,} states")
        self._tests.append(test)
        self._next.append(following)
        return len(self._tests) - 1
