"""A sparse index of train, kept in the manifest, from which `inspect at=` starts its search.

An entry is made at the first batch boundary after every `STEP` tokens, so a small artifact has none.
The index is in the manifest because a further file would change the artifact's identity.
"""

import itertools
from typing import NamedTuple

from prep.core.errors import InputError
from prep.engine.stream import Stream
from prep.tokens.stats import OffsetIndexStats, TokenStats

STEP = 1 << 23
MAX_ENTRIES = 2048
"""A larger artifact keeps every second entry, or every fourth, and so on."""

_WORK_FILE = "offset-index"


class IndexEntry(NamedTuple):
    """The state of a job between two documents. A mix has no source rows, and sets only the first two fields."""

    tokens: int = 0
    documents: int = 0
    """The train documents before this point."""
    val_documents: int = 0
    rows: int = 0
    """The rows read, in all files."""
    file: int = 0
    """This and the following fields are a `RowPosition`."""
    file_rows: int = 0
    unit: int = 0
    batch: int = 0


_FIELDS = " ".join(IndexEntry._fields)
"""Stored with the entries. If readers ever divide files differently, rename the fields that this outdates."""
_NEEDED = IndexEntry._fields.index("unit")
"""Without the fields from here on, a row is found by reading its file from the start."""


def _step(tokens: int) -> int:
    return STEP << (tokens // (STEP * MAX_ENTRIES)).bit_length()


def steps_within(start: int, stop: int) -> range:
    """Return the offsets after `start`, up to `stop`, at which a train of `stop` tokens or more may keep an entry."""
    step = _step(stop)
    return range(start - start % step + step, stop + 1, step)


class OffsetIndexWriter:
    """Collects entries in a work file of the stream, which checkpoints restore with the token files."""

    def __init__(self, stream: Stream, tokens: int) -> None:
        self._stream, self._tokens = stream, tokens

    def offer(self, entry: IndexEntry) -> None:
        """Keep the entry if train has passed a multiple of `STEP` since the last call."""
        if entry.tokens // STEP > self._tokens // STEP:
            self._stream.file(_WORK_FILE).write(" ".join(map(str, entry)).encode() + b"\n")
        self._tokens = entry.tokens

    def close(self) -> OffsetIndexStats | None:
        step = _step(self._tokens)
        entries, last = [], 0
        with open(self._stream.file(_WORK_FILE).path) as lines:
            for line in lines:
                if (multiple := int(line.split()[0]) // step) > last:
                    entries.append(line.strip())
                    last = multiple
        self._stream.drop(_WORK_FILE)
        return {"fields": _FIELDS, "entries": entries} if entries else None


def read_index(stats: TokenStats) -> list[IndexEntry]:
    """Return an artifact's entries in order. The first is always the start of train."""
    if not (index := stats.get("offset_index")):
        return [IndexEntry()]
    pairs = zip(index["fields"].split(), IndexEntry._fields, strict=False)
    known = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    try:
        return [
            IndexEntry(),
            *(IndexEntry(*map(int, line.split()[:known])) for line in index["entries"] if known >= _NEEDED),
        ]
    except ValueError:
        raise InputError("The offset_index in the manifest is damaged.") from None
