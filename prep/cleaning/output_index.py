"""The index that an output of `clean` keeps, so that a later job finds its duplicates without reading its text.

Each part has a file of plain arrays, with a line for each row that was compared. For near duplicates that includes
the removed rows, since a document may be found through one of them. One more file names the rows' sources.
"""

import bisect
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.chats import chat_texts, comparable, read_chats
from prep.cleaning.decisions import DECISION, UPDATE, Decisions
from prep.cleaning.earlier import INDEX, INDEX_VERSION, EarlierCorpus
from prep.cleaning.minhash import HASHES, Method
from prep.cleaning.scan import ScannedPart
from prep.core.arrays import Array, bounds_of, text_bytes
from prep.core.errors import InputError
from prep.core.secrets import redact
from prep.core.untrusted import printable
from prep.engine.manifest import FileEntry
from prep.engine.parts import checksum
from prep.engine.stage import Stage
from prep.stores.files import File
from prep.text.batch import Batch, FileUnit, ReadOptions
from prep.text.readers.detect import units_of
from prep.text.source import SourceFile, dataset_entries

_SOURCES = f"{INDEX}/sources.json"


def _layout(method: Method, lines: int, kept: int) -> dict[str, tuple[np.dtype[Any], int]]:
    """Return the type and the length of each array of a file, in order."""
    arrays: dict[str, tuple[Any, int]] = {"kept": ("<u4", kept), "hashes": ("(3,)<u8", lines)}
    if method.bands:
        near = {"bands": f"({method.bands.number},)<u8", "decisions": DECISION.descr, "sizes": "<u4"}
        arrays |= {name: (kind, lines) for name, kind in (near | {"sketches": f"V{HASHES}"}).items()}
    return {name: (np.dtype(kind), length) for name, (kind, length) in arrays.items()}


def write_index(
    stage: Stage, stem: str, part: ScannedPart, method: Method, decisions: Decisions, kept: Array
) -> None:
    """Write a part's file. `kept` has the numbers of its kept rows. Sizes and sketches are those of the kept row."""
    hashes = part.array("hashes").reshape(-1, 3)
    arrays = {"kept": kept.astype(np.uint32), "hashes": hashes}
    if method.bands:
        own = decisions.of(part)[hashes[:, 2]]
        profiles = decisions.profiles(part, own["kept_row"])
        arrays |= {"bands": part.array("bands"), "decisions": own}
        arrays |= {"sizes": profiles["text_size"], "sketches": profiles["sketch"]}
    else:
        arrays["hashes"] = hashes[np.isin(hashes[:, 2], kept)]
    file, lines = stage.create(f"{INDEX}/{stem}.bin"), len(arrays["hashes"])
    checksums = {}
    for name in _layout(method, lines, len(kept)):
        file.write(data := arrays[name].tobytes())
        checksums[name] = checksum([data])
    counts = {"source_rows": part.rows, "lines": lines, "kept": len(kept)}
    stage.keep(file, {"index": INDEX_VERSION, **counts, "checksums": checksums})


def write_sources(stage: Stage, names: Sequence[str], stretches: Array) -> FileEntry:
    file = stage.create(_SOURCES)
    file.write(data := json.dumps({"names": names, "stretches": stretches.tolist()}).encode())
    return stage.keep(file, {"index": INDEX_VERSION, "checksums": {"sources": checksum([data])}})


def _read_checked(file: File, entry: FileEntry, name: str, start: int, size: int) -> bytes:
    """Read one array. Damage on a disk leaves a file's size and time as they were, and so shows only here."""
    if checksum([data := file.read(start, size)]) != (entry.info or {}).get("checksums", {}).get(name):
        raise InputError(
            f"dedup_against: {printable(redact(file.input.path))} is damaged.\n"
            f"Delete that {INDEX} folder, so that the corpus's text is read instead, and run again."
        )
    return data


def read_sources(corpus: EarlierCorpus) -> tuple[list[str], Array]:
    """Return the names and the stretches of the survey of the job that wrote an index."""
    assert corpus.manifest
    entry = next(each for each in corpus.manifest.files if each.path == _SOURCES)
    stored = json.loads(_read_checked(corpus.index[_SOURCES], entry, "sources", 0, entry.bytes))
    return stored["names"], np.array(stored["stretches"], np.int64).reshape(-1, 3)


@dataclass(frozen=True)
class IndexedPart(ScannedPart):
    """A part of an earlier job. Its decisions are final, and the place of a text is the number of its row."""

    file: File
    texts_in: Sequence[tuple[SourceFile, int]]
    """Each with its rows."""
    options: ReadOptions
    method: Method
    renumbered: Callable[[Array], Array]
    """Turns that job's rows into this job's, or into -1 if they are in a corpus that this job does not have."""

    def _read(self, name: str) -> Array:
        info, at = self.entry.info or {}, 0
        for each, (kind, length) in _layout(self.method, info["lines"], info["kept"]).items():
            if each == name:
                return np.frombuffer(
                    _read_checked(self.file, self.entry, name, at, length * kind.itemsize), kind
                )
            at += length * kind.itemsize
        raise KeyError(name)

    def _usable(self, name: str) -> Array:
        values = self._read(name)
        if (
            not self.method.bands
            or (known := self.renumbered(self._read("decisions")["kept_row"]) >= 0).all()
        ):
            return values
        return np.asarray(values[known])

    def hashes(self) -> Array:
        return self._usable("hashes") + np.array([0, 0, self.start], np.uint64)

    def bands(self) -> Array:
        return self._usable("bands")

    def updates(self) -> Array:
        decisions = self._read("decisions")
        updates = np.empty(len(decisions), UPDATE)
        updates["row"], kept = self._read("hashes")[:, 2] + self.start, updates["kept"]
        kept["row"] = kept["text_at"] = self.renumbered(decisions["kept_row"])
        kept["text_size"], kept["sketch"] = self._read("sizes"), self._read("sketches")
        updates["similarity"] = decisions["similarity"]
        return updates

    def text(self, row: int, limit: int) -> bytes:
        return self.text_reader()(row, 0)[:limit]

    def text_reader(self) -> Callable[[int, int], bytes]:
        """Return a function that reads a kept row's text. Ask in order, since it decodes a row group at a time."""
        kept, firsts = self._read("kept"), bounds_of([rows for _, rows in self.texts_in]).tolist()
        units = functools.cache(lambda file: units_of(self.texts_in[file][0], self.options))
        decoded = functools.lru_cache(1)(lambda file, unit: _texts(self.texts_in[file][0], units(file)[unit]))

        def read(row: int, size: int) -> bytes:
            at = int(np.searchsorted(kept, row - self.start))
            at -= firsts[file := bisect.bisect_right(firsts, at) - 1]
            starts = [0, *itertools.accumulate(each.rows or 0 for each in units(file)[:-1])]
            at -= starts[unit := bisect.bisect_right(starts, at) - 1]
            text = decoded(file, unit)[at : at + 1].combine_chunks()
            if self.options.chats:
                text = comparable(read_chats(text))[0] if self.method.bands else chat_texts(read_chats(text))
            return text_bytes(text).values.tobytes()

        return read


def _texts(file: SourceFile, unit: FileUnit) -> pa.ChunkedArray:
    batches = [each for read in unit.batches() if isinstance(each := read(), Batch)]
    for fault in (fault for batch in batches for fault in batch.faults):
        raise InputError(f"dedup_against: {printable(file.path)}: {fault.cause}")
    return pa.chunked_array([batch.texts for batch in batches], pa.large_string())


def indexed_parts(
    stage: Stage, corpora: Sequence[tuple[EarlierCorpus, ReadOptions]], method: Method
) -> Iterator[list[IndexedPart]]:
    """Yield the parts of each corpus. Parts and rows are numbered through all of them."""
    manifests = [corpus.manifest for corpus, _ in corpora if corpus.manifest]
    starts = bounds_of([each.stats["rows"]["read"] for each in manifests]).tolist()
    by_version = {each.as_input().version: start for each, start in zip(manifests, starts, strict=False)}
    numbers = itertools.count()
    for (corpus, options), manifest, start in zip(corpora, manifests, starts, strict=False):
        renumbered = _renumbering(manifest.stats.get("dedup_against", []), by_version, start)
        files, kept = {file.name: file for file in corpus.source.files}, defaultdict[str, list[Any]](list)
        for entry in dataset_entries(manifest):
            name = entry.path.removeprefix("kept/")
            kept[f"{INDEX}/{name.rpartition('-')[0]}.bin"].append((files[name], (entry.info or {})["rows"]))
        parts = list[IndexedPart]()
        for entry in (each for each in manifest.files if each.path in corpus.index and each.path != _SOURCES):
            rows, reading = (
                (entry.info or {})["source_rows"],
                (corpus.index[entry.path], kept[entry.path], options),
            )
            parts.append(IndexedPart(stage, entry, next(numbers), start, rows, *reading, method, renumbered))
            start += rows
        yield parts


def _renumbering(
    seen: Sequence[dict[str, Any]], starts: dict[Any, int], own: int
) -> Callable[[Array], Array]:
    """A job's rows count from 0, and those of the corpora that it had `seen` lie before them."""
    firsts = bounds_of([each["rows"] for each in seen])
    firsts, now = firsts - firsts[-1], np.array([*(starts.get(each["index"], -1) for each in seen), own])

    def renumbered(rows: Array) -> Array:
        corpus = np.searchsorted(firsts, rows, "right") - 1
        return np.where(now[corpus] < 0, -1, rows - firsts[corpus] + now[corpus])

    return renumbered
