"""Stores encoded rows for a consumer in another process.

Once val is full, all that is left to decide for a row is whether val has its text. The consumer then shares val's
hashes as a part, and whoever stores a batch adds the counts of its rows for train. So the consumer reads no array.
"""

import dataclasses
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from prep.core.arrays import Array
from prep.engine.parts import PartWriter, StoredBatch, read_part
from prep.engine.stage import Stage
from prep.text.report import FILTERED, RowSpan
from prep.tokenizers.documents import Documents, GatheredIds, Ids, blocks
from prep.tokens.cut import SplitCounts
from prep.tokens.encoding.rows import EncodedRows, TokenizeSpec
from prep.tokens.held_out import HashSet
from prep.tokens.output import count_stray_eots

_LOOK_SECONDS = 0.25


@dataclass(frozen=True)
class TrainCounts:
    """What the rows of a batch come to, if val takes none of them and train has room for all."""

    val: str
    """The part with the hashes that they were compared with, or "" if nothing is held out."""
    train: SplitCounts
    copies: int
    empty: int
    filtered: int
    stray_eots: int
    runs: list[int]
    """The tokens for train and those of a copy, in turn."""


@dataclass(frozen=True)
class StoredRows:
    """A batch of `EncodedRows` in a part. Its ids stay there until they are written."""

    batch: StoredBatch
    dtype: np.dtype[Any]
    spans: list[RowSpan]
    counts: TrainCounts | None
    table: Array | None
    """Read at once if there are no counts. On a cluster a worker does that, which saves the driver a request."""

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def read(self) -> EncodedRows:
        rows, table = self.rows, _table(self.batch) if self.table is None else self.table
        ids, is_clean = self.batch.array("ids", self.dtype), self.batch.data["is_clean"]
        documents = Documents(ids, table[:rows], no_stray_eots=is_clean)
        return EncodedRows(self.spans, table[rows : 2 * rows], documents, table[2 * rows :].view(np.uint64))

    def train(self) -> Documents:
        """Return the documents that `counts` describes, with their lengths unread too."""
        assert self.counts
        ids: Ids = (whole := self.batch.array("ids", self.dtype))
        if self.counts.copies:
            runs = np.array(self.counts.runs)
            ids = GatheredIds(whole, runs, np.arange(0, len(runs), 2), range(self.counts.train.tokens))
        lengths = self.batch.array("train" if "train" in self.batch.places else "table", np.int64)
        return Documents(ids, cast(Array, lengths[: self.counts.train.documents]), no_stray_eots=True)


def _table(batch: StoredBatch) -> Array:
    return batch.array("table", np.int64).read()


class RowStore:
    def __init__(self, stage: Stage, spec: TokenizeSpec) -> None:
        self._stage, self._spec, self._looked = stage, spec, -_LOOK_SECONDS
        self._val: tuple[str, HashSet | None] | None = None if spec.holds_out else ("", None)

    def store(self, block: EncodedRows) -> tuple[Any, dict[str, Any]]:
        documents = block.documents
        data = {"spans": list(map(dataclasses.asdict, block.spans)), "is_clean": documents.no_stray_eots}
        table = np.concatenate([documents.lengths, block.sizes, block.hashes.view(np.int64)])
        arrays = {"table": table, "ids": blocks(documents.ids)}
        if val := self._val or self._look_for_val():
            counts, lengths = self._count(block, *val)
            data["counts"] = dataclasses.asdict(counts)
            arrays |= {"train": lengths} if len(lengths) < len(documents.lengths) else {}
        return data, arrays

    def load(self, batch: StoredBatch) -> StoredRows:
        spans = list(map(RowSpan.from_json, batch.data["spans"]))
        if counts := batch.data.get("counts"):
            counts = TrainCounts(**counts | {"train": SplitCounts(**counts["train"])})
        return StoredRows(batch, self._spec.encoder.dtype, spans, counts, None if counts else _table(batch))

    def _count(self, block: EncodedRows, name: str, val: HashSet | None) -> tuple[TrainCounts, Array]:
        lengths, sizes = block.documents.lengths, block.sizes
        in_val = val.holds(block.hashes) if val else np.zeros(len(lengths), bool)
        rows, copies = np.flatnonzero(~in_val & (lengths > 0)), np.flatnonzero(in_val)
        ends = lengths.cumsum()[copies]
        bounds = np.column_stack([ends - lengths[copies], ends]).ravel()
        dirty = () if block.documents.no_stray_eots else block.documents.take(rows)
        counts = TrainCounts(
            name,
            SplitCounts.of(kept := lengths[rows], int(sizes[rows].sum())),
            len(copies),
            int(np.count_nonzero(sizes == 0)),
            int(np.count_nonzero(sizes == FILTERED)),
            sum(count_stray_eots(each, self._spec.vocabulary) for each in dirty),
            np.diff(bounds, prepend=0, append=block.tokens).tolist(),
        )
        return counts, kept

    def _look_for_val(self) -> tuple[str, HashSet | None] | None:
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return None
        self._stage.catch_up()
        self._looked = time.monotonic()
        for record in self._stage.records("val")[-1:]:
            if part := self._stage.finished(record["part"]):
                hashes = HashSet(self._stage.folder)
                self._stage.on_close(hashes.close)
                for batch in read_part(self._stage, part):
                    hashes.add(batch.array("hashes", np.uint64).read())
                self._val = part.path, hashes
        return self._val


def share_val(stage: Stage, digest: str, hashes: Iterable[Array]) -> str:
    """Store the hashes of a full val for `RowStore`, and return the name of that part."""
    if not stage.finished(name := f"val/{digest}.hashes"):
        part = PartWriter(stage, name)
        for block in hashes:
            part.add(hashes=block)
        part.close()
    stage.announce("val", name)
    return name
