"""Gathers the figures and the examples of a job for its manifest.

Units count a few parts each and store their totals, and further Maps add those up until one is left.
"""

import functools
import itertools
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.by_source import SourceRows
from prep.cleaning.decisions import Decisions, duplicates_in
from prep.cleaning.scan import ScannedPart, ScannedParts, stored_batch
from prep.cleaning.screen import (
    BAD_ROW,
    EXAMPLES,
    FIRST_RULE,
    PASSED,
    ROW,
    SEARCHED_BYTES,
    WHERE,
    Screen,
    excerpt,
)
from prep.cleaning.tally import merged
from prep.cleaning.writing import SourceSurvey
from prep.core.arrays import Array
from prep.engine.parts import PartWriter
from prep.engine.sorted_parts import Phases, Slice, Sort, SortedPart, read_ahead, run_units
from prep.engine.sorting import Records
from prep.engine.stage import Stage
from prep.text.batch import SOURCE_NAME

GROUP = 32
"""The parts, or the totals, that a unit adds up."""
_PAIRS, _CLUSTERS = 6, 10

Totals = dict[str, Any]
"""JSON data about consecutive rows. Numbers, and lists and tables of them, are added. `_JOINS` has the others."""
_JOINS: dict[str, Callable[[Any, Any], Any]] = {
    "examples": lambda a, b: {code: [*a.get(code, []), *b.get(code, [])][:EXAMPLES] for code in a | b},
    "tally": merged,
    "found": lambda a, b: sorted({*a, *b}),
    "pairs": lambda a, b: sorted([*a, *b], key=operator.itemgetter(2))[:_PAIRS],
    "largest": lambda a, b: sorted([*a, *b])[:_CLUSTERS],
}


def _added(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        both = first.keys() & second.keys()
        return first | second | {name: _JOINS.get(name, _added)(first[name], second[name]) for name in both}
    return list(map(_added, first, second)) if isinstance(first, list) else first + second


def count_rows(
    parts: ScannedParts, screen: Screen, survey: Callable[[], SourceSurvey], decisions: Decisions
) -> Phases[list[str]]:
    """Count all rows and clusters, and return the names of the few parts whose totals are left to add."""
    stage, by_kept = parts.stage, Sort(parts.stage, "clusters", 2)

    def count(name: str, group: Sequence[ScannedPart]) -> tuple[str, SortedPart | None]:
        totals, copies = Totals(), list[Records]()
        sources = survey().sources if screen.corpus.files[0].source else None
        for own, clusters in read_ahead(
            stage, lambda part: _count(part, screen, sources, decisions.of(part)), group
        ):
            totals = _added(totals, own)
            copies.append(Records(clusters))
        return _store(stage, name, totals), by_kept.store(f"{name}-clusters", copies)

    def add(name: str, names: Sequence[str]) -> str:
        return _store(stage, name, _total(stage, names))

    counted = yield from run_units(stage, "counted", _grouped(parts), count, "Counting")
    slices = (yield from by_kept.merged((each for _, each in counted), readers=0)).slices()
    names = [name for name, _ in counted]
    names += yield from by_kept.units(
        "clusters", slices, lambda name, own: _store(stage, name, _clusters(own))
    )
    for level in itertools.count():
        if len(names) <= GROUP:
            break
        names = yield from run_units(stage, f"added-{level}", _grouped(names), add, "Counting")
    return names


def _grouped(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[at : at + GROUP] for at in range(0, len(items), GROUP)]


def _store(stage: Stage, name: str, totals: Totals) -> str:
    part = PartWriter(stage, name)
    part.add(totals)
    return part.close().path


def _total(stage: Stage, names: Sequence[str]) -> Totals:
    return functools.reduce(_added, read_ahead(stage, lambda name: stored_batch(stage, name).data, names), {})


def _count(
    part: ScannedPart, screen: Screen, sources: SourceRows | None, decisions: Array
) -> tuple[Totals, Array]:
    """Count a part's rows. Also return each kept row that it has duplicates of, with their number."""
    table, notes, duplicate = part.array("table", ROW), part.notes(), duplicates_in(part, decisions)
    codes, examples = np.where(duplicate, len(screen.reasons), table["code"]), dict[str, list[Any]]()
    for code, row, example in notes["examples"]:
        examples.setdefault(str(code), []).append([part.start + row, example])
    rows = np.flatnonzero(duplicate)
    rows = rows[np.argsort(decisions["similarity"][rows], kind="stable")]
    kept, first, copies = np.unique(decisions["kept_row"][rows], return_index=True, return_counts=True)
    totals = {
        "documents": np.bincount(codes, minlength=len(screen.reasons) + 1).tolist(),
        "sizes": np.bincount(codes, table["size"], len(screen.reasons) + 1).astype(int).tolist(),
        "kept_bytes": int(table["kept_size"][codes == PASSED].sum()),
        "empty": int(np.count_nonzero((table["size"] == 0) & (codes != WHERE) & (codes != BAD_ROW))),
        "tally": notes["tally"],
        "examples": examples,
        "found": part.array("found", np.int64).tolist(),
        # The least similar pairs are the ones to check a threshold by.
        "pairs": [
            [part.start + row, *decisions[row].item()] for row in rows[np.sort(first)[:_PAIRS]].tolist()
        ],
    }
    if sources:
        kept_rows = decisions["kept_row"][duplicate]
        totals["by_source"] = sources.count(part.start, table, codes, len(screen.reasons) + 1, kept_rows)
    return totals, np.column_stack([kept, copies]).astype(np.uint64)


def _clusters(own: Slice) -> Totals:
    table = own.records().rows
    keys, starts = np.unique(table[:, 0], return_index=True)
    kept, copies = keys.view(np.int64), np.add.reduceat(table[:, 1], starts).view(np.int64)
    top = np.lexsort([kept, -copies])[:_CLUSTERS]
    return {"clusters": len(kept), "largest": np.column_stack([-copies[top], kept[top]]).tolist()}


def gather_stats(
    parts: ScannedParts,
    screen: Screen,
    survey: SourceSurvey,
    names: Sequence[str],
    text: Callable[[int, int], bytes],
) -> dict[str, Any]:
    """Add up the totals of these names. `text` reads a row's text up to a limit."""
    reasons = [*screen.reasons, (screen.method.reason if screen.method else "", None)]
    duplicate_code, totals = len(reasons) - 1, defaultdict[str, Any](int, _total(parts.stage, names))
    documents, sizes = (np.zeros(len(reasons), int) + totals[name] for name in ("documents", "sizes"))
    order = [code for code in (BAD_ROW, WHERE) if documents[code]] + list(range(FIRST_RULE, duplicate_code))
    order += [duplicate_code] * bool(screen.method)
    stats = {
        "documents": int(documents[PASSED]),
        "text_bytes": totals["kept_bytes"],
        "removed": parts.rows - int(documents[PASSED]),
        "source_text_bytes": int(sizes.sum()),
        "edited_bytes": int(sizes[PASSED]) - totals["kept_bytes"],
        "rows": {
            "read": parts.rows,
            "empty": totals["empty"],
            "filtered": int(documents[WHERE]),
            "bad": survey.reading.bad,
        },
        **survey.reading.listed(),
        "funnel": [
            {
                "reason": reasons[code][0],
                "rule": reasons[code][1],
                "documents": int(documents[code]),
                "bytes": int(sizes[code]),
                "examples": [
                    {"place": survey.place(row), **example}
                    for row, example in totals.get("examples", {}).get(str(code), [])
                ],
            }
            for code in order
        ],
        "tally": totals.get("tally", {}),
        "columns_as_json": survey.columns.as_text,
        "columns_renamed": survey.columns.renamed,
    }
    if any(step.conceal for step in screen.steps):
        own = {survey.columns.text, SOURCE_NAME, *stats["tally"]}
        stats["columns_unredacted"] = [
            name for name in _text_columns(survey.columns.schema) if name not in own
        ]
    if "by_source" in totals:
        stats["sources"] = survey.sources.stats(totals["by_source"], order)
    if screen.index:
        listed, items = screen.index.benchmarks, np.array(totals.get("found", []), np.int64)
        found = np.bincount(screen.index.locate(items)[0], minlength=len(listed)).tolist()
        stats["benchmarks"] = [{**each, "found": count} for each, count in zip(listed, found, strict=True)]
    if screen.method:
        stats["duplicates"] = _duplicates(text, screen, survey, totals)
    return stats


def _text_columns(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _text_columns(field.type, f"{prefix}{field.name}.")
        elif "string" in str(field.type) or "binary" in str(field.type):
            yield prefix + field.name


def _duplicates(
    read: Callable[[int, int], bytes], screen: Screen, survey: SourceSurvey, totals: Totals
) -> dict[str, Any]:
    text_of = functools.cache(lambda row: screen.without_private(read(row, SEARCHED_BYTES)))

    def shown(row: int, beside: int) -> dict[str, str]:
        text, other = text_of(row), text_of(beside)
        return {"place": survey.place(row), "text": excerpt(text, _first_difference(text, other))}

    assert screen.method
    bands = screen.method.bands
    return {
        **({"bands": bands.number, "hashes_per_band": bands.hashes} if bands else {}),
        "clusters": totals["clusters"],
        "pairs": [
            {"removed": shown(row, kept), "kept": shown(kept, row), "similarity": round(similarity, 3)}
            for row, kept, similarity in totals.get("pairs", [])
        ],
        "largest": [
            {"documents": 1 - copies, **shown(row, row)} for copies, row in totals.get("largest", [])
        ],
    }


def _first_difference(first: bytes, second: bytes) -> int:
    """Return the offset at which two texts begin to differ, or 0 if they are equal."""
    return 0 if first == second else len(os.path.commonprefix([first, second]))  # noqa: RUF071
