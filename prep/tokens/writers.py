"""Writes one split's documents as shards. Shard boundaries never depend on how the documents were batched."""

import abc
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.engine.stream import Stream
from prep.tokenizers.documents import Documents, FileIds, Ids
from prep.tokens.formats import TokenShard
from prep.tokens.layout import FileLayout, split_of
from prep.tokens.stats import TokenizerRecord

_LARGE_ENOUGH = 10_000_000  # a shorter shard is read back, so it must fit in one piece of an upload
_WRITE_TOKENS = 1 << 21


@dataclass
class Writer(abc.ABC):
    stream: Stream
    layout: FileLayout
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
            batch = ids[start : start + _WRITE_TOKENS]
            # A temporary file may be closed before another thread gets to read it.
            self.stream.append_as(name, batch.read() if isinstance(batch, FileIds) else batch, self.dtype)

    def _seal(self, name: str, tokens: int, offset: int = 0) -> None:
        self.stream.close(name, {"split": self.split, "tokens": tokens, "offset": offset})


class WholeDocumentWriter(Writer):
    """Writes bare ids with the EOT after each document. A document never spans shards."""

    def write(self, documents: Documents) -> None:
        ids, lengths, limit = documents.ids, documents.lengths, self.layout.limit
        while len(lengths):
            count, size = len(lengths), len(ids)
            if limit is not None and self.held + size > limit:
                ends = np.cumsum(lengths)
                count = int(np.searchsorted(ends, limit - self.held, "right"))
                if count == 0 and self.held:
                    self._close_shard()
                    continue
                count = max(count, 1)
                size = int(ends[count - 1])
            self._append(self._name, ids[:size])
            if self.layout.spec.companions:
                self.stream.file(self._lengths_name).write(lengths[:count])
            self.held, ids, lengths = self.held + size, ids[size:], lengths[count:]

    def close(self) -> None:
        # nanoGPT opens val.bin even if it is empty; the other readers fail on an empty file.
        if self.held or (self.part == self.split and not self.layout.spec.companions):
            self._close_shard()

    @property
    def _name(self) -> str:
        return self.layout.shard(self.part, self.shard)

    @property
    def _lengths_name(self) -> str:
        return f"{self._name}.lengths"

    def _close_shard(self) -> None:
        if names := self.layout.companions(self._name):
            scratch = self.stream.close(self._lengths_name)
            with open(self.stream.stage.path_of(scratch.path), "rb") as file:
                lengths = FileIds(file, np.dtype(np.int64), 0, scratch.bytes // 8)
                shard = TokenShard(self._name, lengths, self.held, self.dtype, self.vocabulary)
                for name, companion in zip(names, self.layout.spec.companions, strict=True):
                    for data in companion.content(shard):
                        self.stream.file(name).write(data)
                    self.stream.close(name, {"split": self.split})
        self._seal(self._name, self.held)
        self.shard, self.held = self.shard + 1, 0


class PackedWriter(Writer):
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
