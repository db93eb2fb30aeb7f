"""Finds exact and near duplicates in flat memory, in three phases.

1. One external sort for each band finds each document's candidates: the first and the two latest earlier rows with
   the same key. So a bucket of any size gives one record for each member, and the work stays linear.
2. Each part's documents are compared with their candidates. This only prepares answers for the last phase.
3. In source order, a document is removed if it is like a document that is kept. This alone does not divide.

Similar texts are no duplicates if they have other operators between the same words, as `a < b` and `a > b` do.
"""

import contextlib
import functools
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prep.cleaning.minhash import HASHES, Method, first_copies, gram_set, jaccard
from prep.cleaning.scan import DECISION, Lookup, ScannedPart, ScannedParts, stored_array
from prep.cleaning.screen import ROW
from prep.cleaning.words import SPELLINGS, is_operator, word_hashes
from prep.core.arrays import Array, Ragged
from prep.core.progress import Progress
from prep.engine import sorting
from prep.engine.parts import PartWriter
from prep.engine.phases import Map, Unit
from prep.engine.sorting import ALL_KEYS, Records, TemporaryFile
from prep.engine.stage import Stage

_ORDER_BITS = np.uint64(16)
_MARGIN = 0.12
"""How far below the threshold an estimate may lie and still be checked: 2.7 standard deviations or more."""
_CHECKED = 8
"""A document is compared in full with at most this many others, those with the highest estimates."""
_CACHED_BYTES = 64 << 10
_ANSWER = np.dtype([("row", "<i8"), ("other", "<i8"), ("similarity", "<f4")])


def sort_map(parts: ScannedParts, method: Method) -> Map[str]:
    """Store the records of copies, and of each band's candidates, in the order of their rows."""

    def sort(stage: Stage, name: str) -> None:
        pa.default_memory_pool().release_unused()  # it still holds what the reading threads freed
        records = _copies(parts) if name == "copies" else _neighbours(parts, name)
        edges, bounds = np.array(parts.bounds, np.uint64), np.zeros(len(parts.bounds), np.int64)

        def by_row() -> Iterator[Array]:
            for table in sorted_by_key(stage, records, range(parts.rows)):
                bounds[:] += np.searchsorted(table[:, 0], edges) * table.shape[1]
                yield table

        stored = PartWriter(stage, name)
        stored.add(records=by_row())
        stored.add(bounds=bounds)
        stored.close()

    units = [Unit(name, name, [name]) for name in ("copies", *_band_names(method))]
    return Map(
        lambda: units, sort, total=len(units), threads=1, label="Sorting"
    )  # a sort has its own threads


def _band_names(method: Method) -> list[str]:
    return [f"band-{band}" for band in range(method.bands.number if method.bands else 0)]


def _records_of(part: ScannedPart, name: str, columns: int) -> Array:
    """Read the records that one sort found for the rows of a part."""
    first, stop = stored_array(part.stage, name, "bounds", np.int64)[part.number : part.number + 2].read()
    return stored_array(part.stage, name, "records", np.int64)[first:stop].read().reshape(-1, columns)


def sorted_by_key(stage: Stage, tables: Iterable[Array], keys: range = ALL_KEYS) -> Iterator[Array]:
    """Sort uint64 rows by their first column. Rows with the same key come together and keep their order."""
    threads = min(stage.job.workers, sorting.MAX_THREADS)
    with contextlib.closing(TemporaryFile(stage.folder)) as file:
        runs = sorting.spill(file, map(Records, tables), keys, threads=1)
        for each in sorting.in_key_order(runs, keys, stage.folder, threads, sorting.RUN_BYTES // 2):
            yield each.rows


def _distinct_rows(part: ScannedPart) -> Array:
    return part.array("distinct") + np.uint64(part.start)


def _copies(parts: ScannedParts) -> Iterator[Array]:
    """Yield rows with their first copy in an earlier part. A part lists each hash once, which bounds a key's rows."""
    tables = (np.column_stack([part.array("hashes").reshape(-1, 2), _distinct_rows(part)]) for part in parts)
    for table in sorted_by_key(parts.stage, tables):
        shared = np.zeros(len(table), bool)
        shared[1:] = table[1:, 0] == table[:-1, 0]
        shared[:-1] |= shared[1:]
        table = table[shared]
        rows, first = table[:, 2], table[first_copies(table[:, :2]), 2]
        yield np.column_stack([rows, first])[rows != first]


def _neighbours(parts: ScannedParts, band: str) -> Iterator[Array]:
    """Yield rows with their three candidates."""

    def tables() -> Iterator[Array]:
        for part in parts:
            keys, rows = part.array(band), _distinct_rows(part)
            # With the position in its low bits, a huge bucket is sorted in batches that fit in memory.
            position = (rows << _ORDER_BITS) // np.uint64(max(1, parts.rows))
            yield np.column_stack([keys >> _ORDER_BITS << _ORDER_BITS | position, rows])[keys != 0]

    carried = np.empty((0, 2), np.uint64)
    for batch in sorted_by_key(parts.stage, tables()):
        table = np.concatenate([carried, batch])
        buckets, rows = table[:, 0] >> _ORDER_BITS, table[:, 1]
        starts = np.append(0, np.flatnonzero(buckets[1:] != buckets[:-1]) + 1)
        first = np.repeat(starts, np.diff(starts, append=len(table)))
        later = np.flatnonzero(first != np.arange(len(table)))
        later = later[later >= len(carried)]
        earlier = first[later], later - 1, np.maximum(later - 2, first[later])
        yield np.column_stack([rows[each] for each in (later, *earlier)])
        carried = table[sorted({starts[-1], *range(max(starts[-1], len(table) - 2), len(table))})]


def compare_map(parts: ScannedParts, method: Method) -> Map[ScannedPart]:
    """Store each part's pairs of a row and a candidate, and the comparisons that deciding will probably ask for."""

    def compare(stage: Stage, part: ScannedPart) -> None:
        pairs = _pairs(part, method)
        with contextlib.closing(Lookup(parts)) as lookup:
            judge = _Judge(lookup, method.threshold)
            for row, earlier in _candidates(pairs):
                # Which candidates are kept is not known yet. In a cluster it is the first.
                if not judge.match(row, earlier[:1]) and earlier[1:]:
                    judge.match(row, earlier)
        stored = PartWriter(stage, f"compared-{part.number}")
        stored.add(
            pairs=pairs, answers=np.array([(*pair, each) for pair, each in judge.answers.items()], _ANSWER)
        )
        stored.close()

    units = [Unit(name := f"compared-{part.number}", part, [name]) for part in parts if method.bands]
    return Map(lambda: units, compare, total=len(units), threads=1, label="Comparing")  # it holds the GIL


def _pairs(part: ScannedPart, method: Method) -> Array:
    """Return the sorted, distinct pairs of a row that is no copy and one of its candidates."""
    shape, found = (part.rows, part.start + part.rows), np.empty(0, np.int64)
    for band in _band_names(method):
        records = _records_of(part, band, 4)
        numbered = np.ravel_multi_index((records[:, :1] - part.start, records[:, 1:]), np.maximum(shape, 1))
        found = np.sort(np.concatenate([found, numbered.ravel()]))
        found = found[np.diff(found, prepend=-1) != 0]
    rows, earlier = np.divmod(found, shape[1])
    return np.column_stack([rows + part.start, earlier])[
        ~np.isin(rows + part.start, _records_of(part, "copies", 2)[:, 0])
    ]


def _candidates(pairs: Array) -> Iterator[tuple[int, list[int]]]:
    for first, stop in itertools.pairwise(
        np.flatnonzero(np.diff(pairs[:, 0], prepend=-1, append=-1)).tolist()
    ):
        yield int(pairs[first, 0]), pairs[first:stop, 1].tolist()


def decide_map(parts: ScannedParts, method: Method) -> Map[None]:
    """Store each part's decisions. It is one unit, since a decision rests on earlier ones."""

    def decide(stage: Stage, _: Iterator[None]) -> None:
        with (
            Progress("Deciding", parts.rows, "rows") as progress,
            contextlib.closing(Lookup(parts)) as lookup,
        ):
            judge, decided = _Judge(lookup, method.threshold), functools.lru_cache(1 << 16)(lookup.decision)
            for part in parts:
                if not stage.finished(part.decisions_name):
                    part.store_decisions(_decisions(part, judge if method.bands else None, decided))
                progress.advance(part.rows)

    units = [Unit("decide", None, [part.decisions_name for part in parts])] if parts else []
    return Map(lambda: units, run_many=decide)


def _decisions(
    part: ScannedPart, judge: "_Judge | None", decided: Callable[[int], tuple[int, float]]
) -> Array:
    """Decide a part's rows. `decided` gives the decision of a row in an earlier part. A copy shares its original's."""
    table, copies = np.ones(part.rows, DECISION), _records_of(part, "copies", 2)
    table["kept_row"] = part.start + np.arange(part.rows)
    table["kept_row"][copies[:, 0] - part.start] = copies[:, 1]
    if judge:
        name, removed = f"compared-{part.number}", {row: decided(first) for row, first in copies.tolist()}
        answers = stored_array(part.stage, name, "answers", _ANSWER).read().tolist()
        judge.answers = {(row, other): similarity for row, other, similarity in answers}
        for row, earlier in _candidates(
            stored_array(part.stage, name, "pairs", np.int64).read().reshape(-1, 2)
        ):
            kept = {
                (decided(each) if each < part.start else removed.get(each, [each]))[0] for each in earlier
            }
            if match := judge.match(row, kept):
                removed[row] = match
        table[[row - part.start for row in removed]] = list(removed.values())
    return np.asarray(table[part.array("table", ROW)["first_copy"]])


class _Judge:
    def __init__(self, lookup: Lookup, threshold: float) -> None:
        self._lookup, self._threshold = lookup, threshold
        self._sketch = functools.lru_cache(1 << 16)(lambda row: int.from_bytes(lookup.sketch(row)))
        self._own = functools.lru_cache(1)(lambda row: (text := lookup.text(row), _grams_of(text)))
        self._short_grams = functools.lru_cache(256)(_grams_of)
        self.answers: dict[tuple[int, int], float] = {}
        """The similarity of each pair of rows that has been compared, or 0 if they are no duplicates."""

    def match(self, row: int, others: Collection[int]) -> tuple[int, float] | None:
        """Return the first of the likely rows that a row duplicates, and their similarity."""
        is_known = len(others) == 1 and (row, *others) in self.answers
        for other in others if is_known else self._likely(row, others):
            if (row, other) not in self.answers:
                self.answers[row, other] = self._similarity(row, other)
            if similarity := self.answers[row, other]:
                return other, similarity
        return None

    def _likely(self, row: int, others: Collection[int]) -> list[int]:
        own, least = self._sketch(row), (self._threshold - _MARGIN) * HASHES
        estimates = sorted((-(own ^ self._sketch(each)).to_bytes(HASHES).count(0), each) for each in others)
        return sorted(each for equal, each in estimates[:_CHECKED] if -equal >= least)

    def _similarity(self, row: int, other: int) -> float:
        (ours, grams), theirs = self._own(row), self._lookup.text(other)
        similarity, alike = jaccard(
            grams, (self._short_grams if len(theirs) <= _CACHED_BYTES else _grams_of)(theirs)
        )
        if similarity < self._threshold:
            return 0
        return similarity if (alike and same_signs(ours, theirs)) or not operators_differ(ours, theirs) else 0


def _grams_of(text: bytes) -> Array:
    texts = Ragged(np.frombuffer(text, np.uint8), np.array([0, len(text)], np.int64))
    return gram_set(word_hashes(texts).values)


_WORD = re.compile(r"([^\W_]+)")
_PUNCTUATION = frozenset({" ", ", ", ". ", "'", "\n"})
_LAYOUT = re.compile(r"\n[ \t]*(?:[-*+>|][ \t]+)+|(?<=\n)[-=*~+|: \t]{3,}\r?(?=\n)")
_EXCLAMATION = re.compile(r"^!+(?!=)|!+(?![=(!]|$)")
_PRODUCT = re.compile(r"[)\]]*(?: +\*+=? +|\*+=?)[(\[]*")
_UNARY = re.compile(r"(?:^,? |[(\[])-\(*\w$|[\s,:]-\d$|[ (\[,:][!~]\(*\w$|\+\+|[¬√±]")
_OPERAND = re.compile(r"\d+|[a-z]")
_NO_SIGNS = bytes(set(range(256)) - set(b"+*/^<>="))
_WIDE_SIGNS = ("\u00d7".encode(), "\u00f7".encode())


class _Operator(NamedTuple):
    symbols: str
    plain: str
    """Without the asterisks that may be emphasis."""
    is_certain: bool
    """Whether it also differs from no operator at all, as a minus sign does."""


def same_signs(first: bytes, second: bytes) -> bool:
    """Tell quickly whether two UTF-8 texts have the common operators in the same order, whatever their words."""

    def signs(text: bytes) -> tuple[bytes, list[int]]:
        # Looking for one byte is much quicker than counting two.
        return text.translate(None, _NO_SIGNS), [sign[1] in text and text.count(sign) for sign in _WIDE_SIGNS]

    return signs(first) == signs(second)


def operators_differ(first: bytes, second: bytes) -> bool:
    """Compare the operators of two UTF-8 texts, wherever they stand between the same words, or between numbers.

    Dashes, bullets, emphasis and exclamation marks vary between copies of the same prose, and do not count.
    """
    split = (_WORD.split(f"\n{text.decode(errors='ignore').lower()}") for text in (first, second))
    texts = [(["", "", *parts[1::2], "", ""], parts[::2]) for parts in split]
    wanted = {
        words[at + 2]
        for words, gaps in texts
        for at, gap in enumerate(gaps)
        if gap not in _PUNCTUATION and _operator(words[at + 1], gap, words[at + 2]).symbols
    }
    ours, theirs = (_by_context(*text, wanted) for text in texts)
    return any(_lists_differ(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())


def _by_context(words: list[str], gaps: list[str], wanted: set[str]) -> dict[Hashable, list[_Operator]]:
    """List the operators before the wanted words and before numbers, by the words around them."""
    found: dict[Hashable, list[_Operator]] = defaultdict(list)
    for at, gap in enumerate(gaps):
        if (right := words[at + 2]) in wanted or right.isdigit():
            before, left, _, after = words[at : at + 4]
            # The word on one side may differ, since another operator gives another result.
            keys: list[Hashable] = [
                (b, left, right, a) for b, a in ((before, after), (before, 0), (0, after))
            ]
            if left.isdigit() and right.isdigit():
                keys.append(before.isdigit() or before)
            operator = _operator(left, gap, right)
            for key in keys:
                found[key].append(operator)
    return found


def _lists_differ(ours: list[_Operator], theirs: list[_Operator]) -> bool:
    if len(ours) == len(theirs):
        return any(map(_differ, ours, theirs))
    return all(_differ(a, b) for a in set(ours) for b in set(theirs))


def _differ(a: _Operator, b: _Operator) -> bool:
    return a.plain != b.plain if a.symbols and b.symbols else a.is_certain or b.is_certain


def _operator(left: str, gap: str, right: str) -> _Operator:
    """Find the operator in the text between two words."""
    if not _OPERAND.fullmatch(left):
        return _parsed(gap, right[:1], False)
    if len(left) < 3 and gap.startswith("!") and not gap.startswith("!="):
        return _Operator("!", "!" + _parsed(gap[1:], right[:1], False).plain, True)
    return _parsed(gap, right[:1], bool(_OPERAND.fullmatch(right)))


@functools.lru_cache(4096)
def _parsed(gap: str, following: str, between_operands: bool) -> _Operator:
    gap = _LAYOUT.sub("\n", unicodedata.normalize("NFKC", gap).translate(SPELLINGS))
    gap = _EXCLAMATION.sub("", gap) if following else gap.replace("!", "")
    symbols = re.sub("-+", "-", "".join(filter(is_operator, gap)))
    if not symbols.strip("()"):
        return _Operator("", "", False)
    plain = symbols if following and _PRODUCT.fullmatch(gap) else symbols.replace("*", "")
    is_binary = between_operands and plain.strip("()-%")
    return _Operator(symbols, plain, bool(is_binary or _UNARY.search(gap + following)))
