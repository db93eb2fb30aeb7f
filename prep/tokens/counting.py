"""Counts a corpus's documents, bytes and tokens by the values of a column, or estimates its tokens from a sample."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.core.arrays import Array, Ragged, text_bytes
from prep.core.errors import InputError, nearest
from prep.core.quantities import count_of, show_count, show_size
from prep.core.untrusted import printable, some
from prep.engine.phases import OrderedUnit, Outcome
from prep.engine.stage import Stage
from prep.text.arrow import as_numpy, column_at
from prep.text.batch import SOURCE_NAME, Batch, LongText
from prep.text.corpus import Corpus, RowPosition, Rows
from prep.text.scanning import Digest, ScanCounts
from prep.tokenizers.encoder import Encoder
from prep.tokenizers.tokenizer import FoundTokenizer

COUNTS = "documents", "bytes", "tokens"
MAX_GROUPS = 1_000_000
_LISTED_GROUPS = 100
"""So many of the largest are in the manifest and the report."""
_EXAMPLES, _EXAMPLE_BYTES = 1000, 300
_LONG_ROW, _FRAGMENT = 16 << 20, 1 << 20
_SAMPLED_UNITS, _SAMPLED_BYTES, _SAMPLED_BATCHES = 8, 2 << 20, 16


def counter_for(tokenizer: FoundTokenizer, workers: int, expected_bytes: int) -> Encoder:
    """Load a tokenizer for counting, for which it needs no delimiter."""
    return Encoder(replace(tokenizer.load(), eos=0), workers, expected_bytes=expected_bytes)


def count_tokens(encoder: Encoder, texts: Ragged) -> Array:
    """Return the tokens of each text, without delimiters."""
    if not len(texts.values):
        return texts.sizes
    if not len(long_rows := np.flatnonzero(texts.sizes > _LONG_ROW)):
        return encoder.ids(texts).sizes
    counts, others = texts.sizes, np.flatnonzero(texts.sizes <= _LONG_ROW)
    counts[others] = count_tokens(encoder, texts.picked(others))
    for row in long_rows.tolist():  # encoded whole, a text takes many times its size
        text = texts.row(row)
        blocks = (text[at : at + _FRAGMENT].tobytes() for at in range(0, len(text), _FRAGMENT))
        counts[row] = _count_long(encoder, blocks)[1]
    return counts


def _count_long(encoder: Encoder, blocks: Iterable[bytes]) -> tuple[int, int]:
    """Return the bytes and the tokens of one long text."""
    sizes = list[int]()

    def measured() -> Iterator[bytes]:
        for block in blocks:
            sizes.append(len(block))
            yield block

    tokens = sum(map(len, encoder.long_ids(measured())))
    return sum(sizes), tokens


def count_rows(encoder: Encoder, corpus: Corpus, by: str | None, rows: Rows) -> Digest:
    """Count a batch's documents by group, and by the power of two of their tokens."""
    (file, first), groups = rows[0], dict[str, int]()
    if isinstance(first, LongText):
        sizes, tokens = (np.array([count]) for count in _count_long(encoder, first.blocks()))
        texts = text_bytes(pa.array([next(first.blocks())], pa.large_string()))
    else:
        batches = [batch.texts for _, batch in rows if isinstance(batch, Batch)]
        texts = text_bytes(batches[0] if len(batches) == 1 else pa.concat_arrays(batches))
        sizes, tokens = texts.sizes, count_tokens(encoder, texts)
    source, numbers = corpus.files[file].source_name, []
    for _, batch in rows:
        values, indices = _values(batch, by, source)
        numbers.append(
            np.array([groups.setdefault(_key(each), len(groups)) for each in values], int)[indices]
        )
    present = np.flatnonzero(sizes)
    used, firsts, group = np.unique(np.concatenate(numbers)[present], return_index=True, return_inverse=True)
    sizes, tokens, keys = sizes[present], tokens[present], list(groups)
    longest = np.zeros(len(used), np.int64)
    np.maximum.at(longest, group, tokens)
    counts = np.array(
        [*(np.bincount(group, each, len(used)) for each in (None, sizes, tokens)), longest], np.int64
    )
    shown = present[firsts[:_LISTED_GROUPS]].tolist()
    return {
        "source": source,
        "groups": [[keys[number], own] for number, own in zip(used.tolist(), counts.T.tolist(), strict=True)],
        "examples": [texts.row(row)[:_EXAMPLE_BYTES].tobytes().decode(errors="ignore") for row in shown],
        "lengths": np.bincount(np.frexp(np.maximum(tokens, 1))[1] - 1).tolist(),
    }, {}


def _values(batch: Batch | LongText, by: str | None, source: str) -> tuple[list[Any], Array]:
    """Return the distinct values of a batch's column, and the index of each row's."""
    indices = np.zeros(len(batch.texts) if isinstance(batch, Batch) else 1, np.int64)
    if by is None or (source and by == SOURCE_NAME):
        return [source or "all"], indices
    if isinstance(batch, LongText):
        return [batch.constants.get(by)], indices
    if (column := _column(batch, by)) is None or column.null_count == len(column):
        return [None], indices
    if pa.types.is_nested(column.type):
        raise InputError(
            f"by={printable(by)} holds {column.type}. Name a column of single values, as in meta.lang."
        )
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if batch.faults:  # their values may not be UTF-8
        column = column.take(pc.if_else(batch.texts.is_valid(), pa.array(range(len(column))), None))
    encoded = pc.dictionary_encode(column.combine_chunks(), null_encoding="encode")
    return encoded.dictionary.to_pylist(), as_numpy(encoded.indices.cast(pa.int64()))


def _column(batch: Batch, name: str) -> pa.ChunkedArray | None:
    with suppress(pa.ArrowInvalid):
        return None if batch.columns is None else column_at(batch.columns, name)
    return None


def _key(value: Any) -> str:
    """Write a value as JSON. A whole number is one group, whether a batch of JSON has it as 1 or as 1.0."""
    if isinstance(value, float) and not math.isfinite(value):
        value = None if math.isnan(value) else str(value)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return json.dumps(value, default=str)


def require_column(corpus: Corpus, by: str) -> None:
    """Raise unless the first rows of some source have this column."""
    known = dict[str, None]()
    firsts = {file.source_name: index for index, file in reversed(list(enumerate(corpus.files)))}
    for index in sorted(firsts.values()):
        with closing(corpus.read(1, RowPosition(index), demand=0)) as batches:
            first = next((each for each in batches if isinstance(each, LongText) or len(each.texts)), None)
        if isinstance(first, LongText):
            known |= dict.fromkeys(first.constants)
        elif first is None or first.columns is None or _column(first, by) is not None:
            return  # unreadable data is reported as a bad row
        else:
            known |= dict.fromkeys(first.columns.flatten().column_names)
    if by not in known:
        hint = printable(nearest(by, known))
        raise InputError(f"by={printable(by)} is none of the source's columns: {some(known, 20)}.{hint}")


class GroupCounts:
    """Adds up what `count_rows` returns."""

    def __init__(self, by: str | None) -> None:
        self._by = by
        self._groups: dict[str, dict[str, list[int]]] = {}
        """By group and source: the COUNTS, and the tokens of the longest document."""
        self._examples: dict[str, str] = {}
        self._lengths: dict[str, list[int]] = {}

    def add(self, counted: dict[str, Any]) -> None:
        source = counted["source"]
        for key, counts in counted["groups"]:
            own = self._groups.setdefault(key, {})
            own[source] = _joined([own[source], counts]) if source in own else counts
        if len(self._groups) > MAX_GROUPS:
            raise InputError(
                f"by={self._by} has over {MAX_GROUPS:,} values. Count by a column that has fewer."
            )
        if len(self._examples) < _EXAMPLES:
            for (key, _), text in zip(counted["groups"], counted["examples"], strict=False):
                self._examples.setdefault(key, text)
        self._lengths[source] = _added([self._lengths.get(source, []), counted["lengths"]])

    def write(self, stage: Stage, name: str, reading: ScanCounts) -> Outcome:
        """Write the list of groups, from the most tokens down."""
        totals = {key: _joined(own.values()) for key, own in self._groups.items()}
        keys, file = sorted(totals, key=lambda key: (-totals[key][2], key)), stage.create(name)
        for number, key in enumerate(keys):
            entry = {"group": json.loads(key), **_named(totals[key])}
            if sources := {source: _named(own) for source, own in self._groups[key].items() if source}:
                entry["sources"] = sources
            file.write(f"{',' if number else '['}\n  {json.dumps(entry, ensure_ascii=False)}".encode())
        file.write(b"\n]\n" if keys else b"[]\n")
        largest = [
            {"group": json.loads(key), **_named(totals[key]), "longest": totals[key][3]}
            | {"example": self._examples.get(key)}
            for key in keys[:_LISTED_GROUPS]
        ]
        stats: dict[str, Any] = _named(_joined(totals.values())) | {"groups": len(keys), "largest": largest}
        stats |= {"lengths": _added(self._lengths.values()), **reading.stats()}
        for source, rows in reading.sources.items():
            if source:
                own = _joined(each[source] for each in self._groups.values() if source in each)
                found = _named(own) | {"rows": dict(rows), "lengths": self._lengths[source]}
                stats.setdefault("sources", {})[source] = found
        return Outcome([stage.keep(file)], stats)


def _joined(counts: Iterable[list[int]]) -> list[int]:
    *summed, longest = zip([0, 0, 0, 0], *counts, strict=True)
    return [*map(sum, summed), max(longest)]


def _added(histograms: Iterable[list[int]]) -> list[int]:
    return list(map(sum, itertools.zip_longest(*histograms, fillvalue=0)))


def _named(counts: list[int]) -> dict[str, Any]:
    return dict(zip(COUNTS, counts, strict=False))


def describe_estimate(
    corpus: Corpus, tokenizer: FoundTokenizer, workers: int, wanted: int | None
) -> Iterator[str]:
    """Yield a dry run's lines on the tokens in the whole source, delimiters included."""
    encoder, sample = counter_for(tokenizer, workers, 0), corpus.sample(_SAMPLED_UNITS)
    is_whole = sum(unit.source_bytes for unit, _ in sample) == corpus.size
    estimate, read, bad = 0.0, 0, 0
    for unit, hits in sample:
        tokens, source_bytes, text, faults = _measure(encoder, unit)
        stands_for = unit.source_bytes if is_whole else corpus.size * hits / _SAMPLED_UNITS
        estimate += tokens * stands_for / max(1, source_bytes)
        read, bad = read + text, bad + faults
    if any(file.streamed for file in corpus.files):
        yield "tokens not estimated: `datasets` does not tell what share of the source it has read"
        return
    rounded = int(float(f"{estimate:.3g}"))
    yield f"tokens about {show_count(rounded)} in the source, from a sample of {show_size(read)} of text"
    if wanted and wanted > estimate:
        yield f"       that is fewer than tokens={show_count(wanted)}, which then needs allow_short=true"
    if bad:
        yield f"       the sample has {count_of(bad, 'bad row')}"


def _measure(encoder: Encoder, unit: OrderedUnit[Rows]) -> tuple[int, int, int, int]:
    """Count the tokens of a unit's start, the stored bytes that they came from, their text's bytes and bad rows."""
    counts = list[tuple[int, int, int, int]]()
    for read in unit.batches():
        # A decompressor reads ahead. Between two of its reads, that cancels out.
        if len(counts) > 1 and counts[-1][1] and sum(each[1] for each in counts[1:]) >= _SAMPLED_BYTES:
            del counts[0]
            break
        if len(counts) == _SAMPLED_BATCHES:
            break
        counts.append(_total(_measure_batch(encoder, batch) for _, batch in read()))
    return _total(counts)


def _total(counts: Iterable[tuple[int, int, int, int]]) -> tuple[int, int, int, int]:
    tokens, source_bytes, text, bad = map(sum, zip((0, 0, 0, 0), *counts, strict=True))
    return tokens, source_bytes, text, bad


def _measure_batch(encoder: Encoder, batch: Batch | LongText) -> tuple[int, int, int, int]:
    if isinstance(batch, LongText):
        size, tokens = _count_long(encoder, itertools.islice(batch.blocks(), _SAMPLED_BATCHES))
        return tokens * batch.estimated_bytes // size, batch.source_bytes, size, 0
    texts = text_bytes(batch.texts)
    delimiters = np.count_nonzero(texts.sizes) * (1 + (encoder.tokenizer.bos is not None))
    return (
        int(count_tokens(encoder, texts).sum() + delimiters),
        batch.source_bytes,
        len(texts.values),
        len(batch.faults),
    )
