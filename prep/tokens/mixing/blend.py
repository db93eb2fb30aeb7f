"""Interleaves the documents of several inputs, so that their shares of tokens hold at every point."""

import hashlib
import heapq
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from prep.core.errors import InputError, OutputError


@dataclass
class Ingredient:
    """One split of one input, and what has been taken from it."""

    name: str
    read: Callable[[], Iterator[bytes]]
    weight: float
    documents: int = 0
    tokens: int = 0
    duplicates: int = 0
    consumed: int = 0
    """Tokens read, duplicates included."""


class Seen:
    """The hashes of the documents taken, on disk so that memory stays flat. It is rebuilt on a resume."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA locking_mode=EXCLUSIVE;"
            "PRAGMA cache_size=-200000; CREATE TABLE seen (hash BLOB PRIMARY KEY, owner TEXT) WITHOUT ROWID;"
        )

    def is_first(self, document: bytes, place: str) -> bool:
        """Whether this place is the first to hold the document. It stays so in later epochs."""
        key = hashlib.sha256(document).digest()[:16]
        try:
            if self._db.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, place)).rowcount:
                return True
            return bool(
                self._db.execute("SELECT owner FROM seen WHERE hash = ?", (key,)).fetchone()[0] == place
            )
        except sqlite3.OperationalError as error:
            raise OutputError(f"Cannot keep the hashes for dedup in {self._path.parent}: {error}.") from None

    def close(self) -> None:
        self._db.close()
        self._path.unlink(missing_ok=True)


WhenEmpty = Literal["go on", "stop", "fail", "repeat"]


def blend(
    ingredients: Sequence[Ingredient],
    width: int,
    total: int | None,
    when_empty: WhenEmpty,
    seen: Seen | None,
    split: str,
) -> Iterator[bytes]:
    """Takes from whichever input is furthest behind its share, while fewer than `total` tokens are out."""
    streams = [
        _epochs(each, width, when_empty == "repeat", seen, f"{split[0]}{number}")
        for number, each in enumerate(ingredients)
    ]
    turns, out = [(0.0, number) for number, each in enumerate(ingredients) if each.weight], 0
    while turns and (total is None or out < total):
        number = turns[0][1]
        ingredient, document = ingredients[number], next(streams[number], None)
        if document is not None:
            size = len(document) // width
            ingredient.documents += 1
            ingredient.tokens += size
            out += size
            heapq.heapreplace(turns, (ingredient.tokens / ingredient.weight, number))
            yield document
        elif when_empty == "go on":
            heapq.heappop(turns)
        elif when_empty == "stop":
            return
        else:
            raise InputError(
                f"{ingredient.name} is too small for its share: less {ingredient.duplicates:,} duplicates it has "
                f"{ingredient.tokens:,} tokens.\nLower tokens or its weight, or pass repeat=true."
            )


def _epochs(ingredient: Ingredient, width: int, repeat: bool, seen: Seen | None, tag: str) -> Iterator[bytes]:
    while True:
        before = ingredient.documents
        for number, document in enumerate(ingredient.read()):
            ingredient.consumed += len(document) // width
            if seen is None or seen.is_first(document, f"{tag}:{number}"):
                yield document
            else:
                ingredient.duplicates += 1
        if not repeat or ingredient.documents == before:
            return
