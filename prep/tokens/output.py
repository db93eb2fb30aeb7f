"""Writes both splits of a token artifact in one format, and collects their stats."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from prep.engine.journal import Record
from prep.engine.manifest import FileEntry
from prep.engine.phases import Outcome
from prep.engine.stage import Stage
from prep.engine.stream import PLACES, Stream
from prep.tokenizers.documents import Documents, FileIds, Ids, as_array, blocks
from prep.tokens.artifact import SplitFiles, first_documents, most_common_tokens
from prep.tokens.companions import with_companions
from prep.tokens.cut import SplitCounts
from prep.tokens.layout import SPLITS, TokenLayout, split_of
from prep.tokens.offset_index import OffsetIndexWriter
from prep.tokens.stats import SplitStats, TokenizerRecord, TokenStats

_LARGE_ENOUGH = 10_000_000  # a shorter shard is read back, so it must fit in one piece of an upload
_WRITE_TOKENS = 1 << 21


@dataclass
class SplitWriter(abc.ABC):
    stream: Stream
    layout: TokenLayout
    vocabulary: TokenizerRecord
    part: str
    shard: int = 0
    held: int = 0
    """The tokens in the shard being written. This and `shard` are all that a resumed writer needs."""

    @property
    def split(self) -> str:
        return split_of(self.part)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.layout.spec.dtype(self.vocabulary.size)).newbyteorder("<")

    @abc.abstractmethod
    def write(self, documents: Documents) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def _append(self, name: str, ids: Ids) -> None:
        for start in range(0, len(ids), _WRITE_TOKENS):
            batch = ids if len(ids) <= _WRITE_TOKENS else ids[start : start + _WRITE_TOKENS]
            # A temporary file may be closed before another thread gets to read it.
            self.stream.append_as(name, batch.read() if isinstance(batch, FileIds) else batch, self.dtype)

    def _seal(self, name: str, tokens: int, offset: int = 0) -> None:
        self.stream.close(name, {"split": self.split, "tokens": tokens, "offset": offset})


class WholeDocumentWriter(SplitWriter):
    """Writes bare ids with the EOT after each document. A document never spans shards."""

    def write(self, documents: Documents) -> None:
        ids, lengths, limit = documents.ids, documents.lengths, self.layout.limit
        while limit is not None and len(lengths) and self.held + len(ids) > limit:
            ends = np.cumsum(lengths := as_array(lengths))
            count = int(np.searchsorted(ends, limit - self.held, "right"))
            if count == 0 and self.held:
                self._close_shard()
                continue
            size = int(ends[(count := max(count, 1)) - 1])
            self._add(ids[:size], lengths[:count])
            ids, lengths = ids[size:], lengths[count:]
        if len(lengths):
            self._add(ids, lengths)

    def _add(self, ids: Ids, lengths: Ids) -> None:
        self._append(name := self._name, ids)
        if self.layout.spec.companions:
            self.stream.append(f"{name}.lengths", lengths)
        self.held += len(ids)

    def close(self) -> None:
        # nanoGPT opens val.bin even if it is empty; the other readers fail on an empty file.
        if self.held or (self.part == self.split and not self.layout.spec.companions):
            self._close_shard()

    @property
    def _name(self) -> str:
        return self.layout.shard(self.part, self.shard)

    def _close_shard(self) -> None:
        if self.layout.spec.companions:
            self.stream.close(
                f"{self._name}.lengths", {"split": self.split, "lengths_of": self._name, "total": self.held}
            )
        self._seal(self._name, self.held)
        self.shard, self.held = self.shard + 1, 0


class PackedWriter(SplitWriter):
    """Writes shards of equal size with a header, and the EOT before each document.

    The loaders abort on a shard smaller than a batch, so a short last shard is appended to the one before.
    A shard therefore stays open until the next one is large enough.
    """

    def write(self, documents: Documents) -> None:
        if len(documents.ids):
            self._write(np.array([self.vocabulary.eot]))
            self._write(documents.ids[:-1] if documents.ended else documents.ids)

    def close(self) -> None:
        if self.shard and self.held < self._enough:
            if self.held:
                tail = self.stream.read(name := self._file(self.shard))
                self._append(
                    self._file(self.shard - 1), np.frombuffer(tail, self.dtype, offset=len(self._header(0)))
                )
                self.stream.drop(name)
            self._close_shard(self.shard - 1, self._limit + self.held)
        elif self.held:
            self._close_shard(self.shard, self.held)

    @property
    def _limit(self) -> int:
        assert self.layout.limit
        return self.layout.limit

    @property
    def _enough(self) -> int:
        return max(1, min(self._limit // 2, _LARGE_ENOUGH))

    def _write(self, ids: Ids) -> None:
        while len(ids):
            size = min(len(ids), self._limit - self.held)
            self._append(self._file(self.shard), ids[:size])
            if self.shard and self.held < self._enough <= self.held + size:
                self._close_shard(self.shard - 1, self._limit)
            self.held, ids = self.held + size, ids[size:]
            if self.held == self._limit:
                self.shard, self.held = self.shard + 1, 0

    def _file(self, shard: int) -> str:
        # The header is written first with the full count, so that a full shard is hashed as it is written.
        name = self.layout.shard(self.part, shard + (self.split == "train"))
        if not self.stream.is_open(name):
            self.stream.append(name, self._header(self._limit))
        return name

    def _close_shard(self, shard: int, tokens: int) -> None:
        name, header = self._file(shard), self._header(tokens)
        if tokens != self._limit:
            self.stream.rewrite_start(name, header)
        self._seal(name, tokens, len(header))

    def _header(self, tokens: int) -> bytes:
        assert self.layout.spec.header
        return self.layout.spec.header(self.dtype, tokens)


class TokenOutput:
    def __init__(
        self, stream: Stream, layout: TokenLayout, vocabulary: TokenizerRecord, state: Record | None
    ) -> None:
        """Start writing, or resume from the `state()` that was saved in the stream's checkpoint."""
        self._stream, self._layout, self._vocabulary = stream, layout, vocabulary
        self.counts = {part: SplitCounts(**state[part]) if state else SplitCounts() for part in layout.parts}
        self.stray_eots: int = state["stray_eots"] if state else 0
        self.index = OffsetIndexWriter(stream, self.counts["train"].tokens)
        kind: Callable[..., SplitWriter] = PackedWriter if layout.spec.packed else WholeDocumentWriter
        self._writers = {
            part: kind(stream, layout, vocabulary, part, *(state["writers"][part] if state else ()))
            for part in layout.parts
        }

    def write(self, part: str, runs: Sequence[Documents], counts: SplitCounts) -> None:
        """Append documents. Their lengths may be a `StoredArray`, which is read only where a shard ends."""
        for documents in runs:
            self._writers[part].write(documents)
            self.stray_eots += 0 if documents.no_stray_eots else count_stray_eots(documents, self._vocabulary)
        self.counts[part].include(counts)

    def state(self) -> Record:
        writers = {part: [writer.shard, writer.held] for part, writer in self._writers.items()}
        counts = {part: asdict(count) for part, count in self.counts.items()}
        return {**counts, "stray_eots": self.stray_eots, "writers": writers}

    def close(self, single_document: bool) -> tuple[list[FileEntry], TokenStats]:
        """Finish the files, and return them in the order of publication with the stats less the examples."""
        for writer in self._writers.values():
            writer.close()
        kept = [(entry, entry.info) for entry in self._stream.closed if entry.info]
        places = {name: place for place, name in enumerate(self._layout.val_sets)}

        def order(pair: tuple[FileEntry, Record]) -> tuple[int, int]:
            entry, split = pair[0], pair[1]["split"]
            return SPLITS.index(split), places[
                entry.path.removeprefix(PLACES).split("/")[1]
            ] if places and split == "val" else 0

        files = [entry for entry, _ in sorted(kept, key=order)]
        dtype, vocabulary = self._writers["train"].dtype, self._vocabulary
        stats: TokenStats = {
            "train": self._split_stats("train"),
            "val": self._split_stats("val"),
            "lone_document": single_document,
            "format": self._layout.format,
            "dtype": dtype.name,
            "tokenizer": vocabulary.tokenizer_stats(),
            "special_tokens": vocabulary.special_token_stats(),
            "stray_eots": self.stray_eots,
        }
        if index := self.index.close():
            stats["offset_index"] = index
        return files, stats

    def _split_stats(self, split: str) -> SplitStats:
        total = SplitCounts.total([each for part, each in self.counts.items() if split_of(part) == split])
        return SplitStats(
            documents=total.documents, tokens=total.tokens, text_bytes=total.text_bytes, lengths=total.lengths
        )


def count_stray_eots(documents: Documents, vocabulary: TokenizerRecord) -> int:
    """Count the EOT ids that came from the texts. `mix` finds documents by EOT, so it must know."""
    found = sum(int(np.count_nonzero(block == vocabulary.eot)) for block in blocks(documents.ids))
    return max(0, found - int(np.count_nonzero(documents.lengths)) * (1 + (vocabulary.bos == vocabulary.eot)))


def finished_tokens(
    stage: Stage,
    stats: Record,
    layout: TokenLayout,
    vocabulary: TokenizerRecord,
    decode: Callable[[Sequence[int]], str],
) -> Outcome:
    """Return the files to publish, and the stats with what the report shows of those files."""
    files, dtype = with_companions([each for each in stage.unit_files if each.sha256], layout), stats["dtype"]
    read = {split: SplitFiles(files, split, dtype, stage.path_of, stage.read) for split in SPLITS}
    examples = {
        "commonest": most_common_tokens(read["train"], decode, vocabulary.unk),
        "first_documents": {split: first_documents(read[split], decode, vocabulary.eot) for split in SPLITS},
    }
    return Outcome(files, stats | examples)
