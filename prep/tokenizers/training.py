"""Draws a seeded sample of a corpus, has BPE trained on it, and measures tokenizers on it."""

import functools
import itertools
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from prep.core.arrays import Array, Ragged, as_binary, bounds_of, gathered, text_bytes
from prep.core.processes import Child
from prep.core.threads import ordered_map
from prep.engine.parts import StoredBatch
from prep.text.batch import LongText
from prep.text.corpus import Corpus, Rows
from prep.text.scanning import Digest
from prep.tokenizers.bpe import SEPARATOR, Merges, send_merges
from prep.tokenizers.encoder import Encoder

_PIECE = 1 << 20
"""A longer document is drawn in pieces, so that a corpus in one file can be sampled too."""
_ALL = np.uint64(2**64 - 1)
_DOCUMENT = np.dtype([("hash", "<u8"), ("size", "<i8")])


class Sampler:
    """Draws the documents with the lowest seeded hashes, up to a number of bytes.

    Each process drops those that cannot be among them, by what it has seen. So little more than the sample is stored.
    """

    def __init__(self, corpus: Corpus, size: int, seed: int) -> None:
        self._corpus, self._size, self._seed = corpus, size, seed % 2**64
        self._seen, self._new_bytes, self._last = list[Array](), 0, _ALL
        self._lock = threading.Lock()

    def candidates(self, rows: Rows) -> Digest:
        documents, texts = [np.empty(0, _DOCUMENT)], list[Array]()
        for pieces in _pieces(rows):
            own = np.empty(len(pieces.sizes), _DOCUMENT)
            view, spans = pieces.values.data, itertools.pairwise(pieces.bounds.tolist())
            own["hash"] = np.array(
                [xxhash.xxh3_64_intdigest(view[a:b], self._seed) for a, b in spans], np.uint64
            )
            own["size"] = pieces.sizes
            wanted = (own["hash"] <= self._last) & (own["size"] > 0)
            documents.append(own[wanted])
            texts.append(_only(pieces, wanted).values)
            self._note(documents[-1])
        found = np.concatenate(documents)
        arrays = {"documents": found.view(np.uint8), "texts": np.concatenate(texts)} if len(found) else {}
        return self._corpus.files[rows[0][0]].source_name, arrays

    def _note(self, documents: Array) -> None:
        with self._lock:
            self._seen.append(documents)
            self._new_bytes += int(documents["size"].sum())
            if self._new_bytes > self._size // 4:
                seen = np.concatenate(self._seen)
                seen = seen[np.unique(seen["hash"], return_index=True)[1]]  # a batch may be read twice
                self._last = min(self._last, _last_hash(seen, self._size))
                self._seen, self._new_bytes = [seen[seen["hash"] <= self._last]], 0

    def sample(self, batches: Sequence[StoredBatch]) -> "TextSample":
        """Choose among the candidates of all processes."""
        lowest, waiting, last = np.empty(0, _DOCUMENT), list[Array](), _ALL
        for number, batch in enumerate(batches, 1):
            waiting.append(batch.array("documents", _DOCUMENT).read())
            if number % 256 == 0 or number == len(batches):
                lowest, waiting = np.concatenate([lowest, *waiting]), []
                last = _last_hash(lowest[np.argsort(lowest["hash"])], self._size)
                lowest = lowest[lowest["hash"] <= last]
        return TextSample(batches, last)


def _last_hash(ascending: Array, size: int) -> np.uint64:
    """Return the hash of the document with which so many bytes are reached."""
    at = np.cumsum(ascending["size"]).searchsorted(size)
    return np.uint64(ascending["hash"][at]) if at < len(ascending) else _ALL


def _only(texts: Ragged, wanted: Array) -> Ragged:
    if wanted.all():
        return texts
    values = gathered(as_binary(texts.values, texts.sizes), np.flatnonzero(wanted))
    return Ragged(values, bounds_of(texts.sizes[wanted]))


def _pieces(rows: Rows) -> Iterator[Ragged]:
    if isinstance(first := rows[0][1], LongText):
        yield from (
            Ragged(np.frombuffer(block, np.uint8), bounds_of([len(block)])) for block in first.blocks()
        )
        return
    texts = text_bytes(
        pa.concat_arrays([batch.texts for _, batch in rows if not isinstance(batch, LongText)])
    )
    cuts = [
        at + int((texts.values[at : at + 4] & 0xC0 != 0x80).argmax())  # between characters
        for row in np.flatnonzero(texts.sizes > _PIECE).tolist()
        for at in range(texts.bounds[row] + _PIECE, texts.bounds[row + 1] - 4, _PIECE)
    ]
    yield Ragged(texts.values, np.sort(np.concatenate([texts.bounds, np.array(cuts, np.int64)])))


class TextSample:
    def __init__(self, batches: Sequence[StoredBatch], last: np.uint64) -> None:
        self._batches, self._last = batches, last

    def __iter__(self) -> Iterator[tuple[str, Ragged]]:
        """Yield batches of documents, each with the name of its source."""
        for batch in self._batches:
            documents = batch.array("documents", _DOCUMENT).read()
            if (wanted := documents["hash"] <= self._last).any():
                texts = Ragged(batch.array("texts").read(), bounds_of(documents["size"]))
                yield batch.data[1], _only(texts, wanted)


def train(sample: TextSample, count: int, regex: str | None, workers: int, scratch: Path) -> Merges:
    """Learn up to `count` merges. That cannot be interrupted, so a child does it."""
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        for _, texts in sample:
            file.write(np.insert(texts.values, texts.bounds[1:], ord(SEPARATOR)).data)
        file.flush()
        main = functools.partial(send_merges, Path(file.name), count, regex)
        threads = {"RAYON_NUM_THREADS": str(workers), "TOKENIZERS_PARALLELISM": "true"}
        with closing(Child("trainer", main, threads, quiet=True)) as child:
            merges: Merges = child.receive()
    return merges


def measure(sample: TextSample, encoder: Encoder) -> dict[str, Counter[str]]:
    """Return the documents, bytes and tokens of each source's part of a sample."""

    def count(batch: tuple[str, Ragged]) -> tuple[str, dict[str, int]]:
        source, texts = batch
        tokens = len(encoder.ids(texts).values)
        return source, {"documents": len(texts.sizes), "bytes": len(texts.values), "tokens": tokens}

    sources = dict[str, Counter[str]]()
    with closing(ordered_map(count, sample, encoder.workers)) as counted:
        for source, counts in counted:
            sources.setdefault(source, Counter()).update(counts)
    return sources
