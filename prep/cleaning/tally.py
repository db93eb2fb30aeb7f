"""What Steps count beside their verdicts: labels, and histograms of scores with an example in each bin.

A tally is JSON data. Those of batches are merged in the source's order, so no executor changes the result.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.cleaning.step_report import bin_width
from prep.core.arrays import Array

Tally = dict[str, dict[str, Any]]
"""By name, `{"counts": {label: rows}}`, or `{"level": n, "bins": [[index, rows, value, text], ...]}`."""
MOST_BINS, MOST_LABELS = 40, 250
OTHERS = "(others)"
_LABEL_CHARS = 80


def column_tally(values: pa.Array, text_of: Callable[[int], str]) -> dict[str, Any] | None:
    """Count a column's numbers or labels, apart from nulls. Return None for a column of anything else."""
    kind, types = values.type, pa.types
    if types.is_integer(kind) or types.is_floating(kind):
        numbers = values.cast(pa.float64(), safe=False).fill_null(np.nan)
        array = np.frombuffer(numbers.buffers()[1], np.float64, len(numbers), 8 * numbers.offset)
        return _histogram(array, 0 if types.is_integer(kind) else -24, text_of)
    if kind in (pa.string(), pa.large_string(), pa.bool_()):
        found = pc.value_counts(values.drop_null().cast(pa.large_string())).to_pylist()
        counts = Counter[str]()
        for each in found:
            counts[each["values"][:_LABEL_CHARS]] += each["counts"]
        return {"counts": _capped(counts)}
    return None


def _histogram(values: Array, finest: int, text_of: Callable[[int], str]) -> dict[str, Any] | None:
    if not len(rows := np.flatnonzero(np.abs(values) < 1e300)):
        return None
    low, high = float(values[rows].min()), float(values[rows].max())
    needed = max((high - low) / MOST_BINS, max(-low, high) * 1e-9)
    level = next(each for each in itertools.count(finest) if bin_width(each) >= needed)
    places = np.floor(np.round(values[rows] / bin_width(level), 5))  # 0.3 / 0.1 is just below 3
    indices, firsts, counts = np.unique(places.astype(np.int64), return_index=True, return_counts=True)
    bins = [
        [index, count, float(f"{values[row]:.6g}"), text_of(row)]
        for index, count, row in zip(indices.tolist(), counts.tolist(), rows[firsts].tolist(), strict=True)
    ]
    return {"level": level, "bins": bins}


def merged(earlier: Tally, later: Tally) -> Tally:
    result = dict(earlier)
    for name, new in later.items():
        if (old := result.get(name)) is None:
            result[name] = new
        elif "counts" in old and "counts" in new:
            result[name] = {"counts": _capped(Counter(old["counts"]) + Counter(new["counts"]))}
        elif "bins" in old and "bins" in new:
            result[name] = _joined(old, new)
    return result


def _capped(counts: Counter[str]) -> dict[str, int]:
    others = counts.pop(OTHERS, 0)
    kept = dict(counts.most_common(MOST_LABELS))
    others += counts.total() - sum(kept.values())
    return kept | ({OTHERS: others} if others else {})


def _joined(*histograms: dict[str, Any]) -> dict[str, Any]:
    """Add histograms in the narrowest bins of which few enough span them all."""
    level = max(each["level"] for each in histograms)
    while True:
        bins: dict[int, list[Any]] = {}
        for each in histograms:
            factor = 1
            for finer in range(each["level"], level):
                factor *= 2 if finer % 2 else 5
            for index, count, *example in each["bins"]:
                bins.setdefault(index // factor, [index // factor, 0, *example])[1] += count
        if max(bins) - min(bins) <= MOST_BINS:
            return {"level": level, "bins": sorted(bins.values())}
        level += 1
