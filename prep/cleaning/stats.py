"""Gathers the figures and the examples of a job for its manifest."""

import contextlib
import heapq
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from prep.cleaning.duplicates import sorted_by_key
from prep.cleaning.scan import Lookup, ScannedParts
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
from prep.cleaning.tally import Tally, merged
from prep.cleaning.writing import SourceSurvey, duplicates_in
from prep.core.arrays import Array

_PAIRS, _CLUSTERS = 6, 10


def gather_stats(parts: ScannedParts, screen: Screen, survey: SourceSurvey) -> dict[str, Any]:
    reasons = [*screen.reasons, (screen.method.reason if screen.method else "", None)]
    documents, sizes = np.zeros((2, len(reasons)), int)
    duplicate_code = len(reasons) - 1
    examples, kept_bytes, empty, tally = dict[int, list[dict[str, Any]]](), 0, 0, Tally()
    for part in parts:
        table, notes = part.array("table", ROW), part.notes()
        codes = np.where(duplicates_in(part, screen), duplicate_code, table["code"])
        documents += np.bincount(codes, minlength=len(reasons))
        sizes += np.bincount(codes, table["size"], len(reasons)).astype(int)
        kept_bytes += int(table["kept_size"][codes == PASSED].sum())
        empty += int(np.count_nonzero((table["size"] == 0) & (codes != WHERE) & (codes != BAD_ROW)))
        tally = merged(tally, notes["tally"])
        for code, row, example in notes["examples"]:
            if len(shown := examples.setdefault(code, [])) < EXAMPLES:
                shown.append({"place": survey.place(part.start + row), **example})
    order = [code for code in (BAD_ROW, WHERE) if documents[code]] + list(range(FIRST_RULE, duplicate_code))
    order += [duplicate_code] * bool(screen.method)
    stats = {
        "documents": int(documents[PASSED]),
        "text_bytes": kept_bytes,
        "removed": parts.rows - int(documents[PASSED]),
        "source_text_bytes": int(sizes.sum()),
        "edited_bytes": int(sizes[PASSED]) - kept_bytes,
        "rows": {
            "read": parts.rows,
            "empty": empty,
            "filtered": int(documents[WHERE]),
            "bad": survey.reading.bad,
        },
        "bad_rows": survey.reading.bad_rows,
        "funnel": [
            {
                "reason": reasons[code][0],
                "rule": reasons[code][1],
                "documents": int(documents[code]),
                "bytes": int(sizes[code]),
                "examples": examples.get(code, []),
            }
            for code in order
        ],
        "unspaced": tally.pop("unspaced", {"counts": {}})["counts"].get("rows", 0),
        "tally": tally,
        "columns_as_json": survey.columns.as_text,
        "columns_renamed": survey.columns.renamed,
    }
    if screen.index:
        stats["benchmarks"] = _benchmarks(parts, screen)
    if screen.method:
        stats["duplicates"] = _duplicates(parts, screen, survey)
    return stats


def _benchmarks(parts: ScannedParts, screen: Screen) -> list[dict[str, Any]]:
    assert screen.index
    listed, items = screen.index.benchmarks, np.empty(0, np.int64)
    for part in parts:
        items = np.union1d(items, part.array("found", np.int64))
    found = np.bincount(screen.index.locate(items)[0], minlength=len(listed)).tolist()
    return [{**each, "found": count} for each, count in zip(listed, found, strict=True)]


def _duplicates(parts: ScannedParts, screen: Screen, survey: SourceSurvey) -> dict[str, Any]:
    pairs: list[tuple[Any, ...]] = []

    def counts() -> Iterator[Array]:
        for part in parts:
            rows = np.flatnonzero(duplicates_in(part, screen))
            decisions = part.decisions()[rows]
            order = np.argsort(decisions["similarity"], kind="stable")
            rows, decisions = rows[order], decisions[order]
            kept, first, copies = np.unique(decisions["kept_row"], return_index=True, return_counts=True)
            # The least similar pairs are the ones to check a threshold by.
            lowest = np.sort(first)[:_PAIRS]
            found = [(part.start + int(rows[at]), *decisions[at].item()) for at in lowest]
            pairs[:] = sorted([*pairs, *found], key=lambda pair: pair[2])[:_PAIRS]
            yield np.column_stack([kept, copies]).astype(np.uint64)

    clusters, largest = 0, list[tuple[int, int]]()
    for table in sorted_by_key(parts.stage, counts(), range(parts.rows)):
        kept, starts = np.unique(table[:, 0], return_index=True)
        copies = np.add.reduceat(table[:, 1], starts).astype(np.int64)
        top = np.argsort(-copies, kind="stable")[:_CLUSTERS]
        clusters += len(kept)
        largest = heapq.nsmallest(
            _CLUSTERS, [*largest, *zip((-copies[top]).tolist(), kept[top].tolist(), strict=True)]
        )
    with contextlib.closing(Lookup(parts)) as lookup:

        def shown(row: int, beside: int) -> dict[str, str]:
            text, other = (lookup.text(each, SEARCHED_BYTES) for each in (row, beside))
            return {"place": survey.place(row), "text": excerpt(text, _first_difference(text, other))}

        assert screen.method
        bands = screen.method.bands
        return {
            **({"bands": bands.number, "hashes_per_band": bands.hashes} if bands else {}),
            "clusters": clusters,
            "pairs": [
                {"removed": shown(row, kept), "kept": shown(kept, row), "similarity": round(similarity, 3)}
                for row, kept, similarity in pairs
            ],
            "largest": [{"documents": 1 - copies, **shown(row, row)} for copies, row in largest],
        }


def _first_difference(first: bytes, second: bytes) -> int:
    """Return the offset at which two texts begin to differ, or 0 if they are equal."""
    return 0 if first == second else len(os.path.commonprefix([first, second]))  # noqa: RUF071
