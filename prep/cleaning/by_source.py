"""Gives a job's counts by named source, and says which source repeats which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.core.arrays import Array
from prep.text.named_sources import source_names
from prep.text.source import SourceFile


@dataclass(frozen=True)
class SourceRows:
    """The sources, and where each begins among the rows of all."""

    names: list[str]
    starts: Array

    @classmethod
    def of(cls, files: Sequence[SourceFile], stretches: Array) -> "SourceRows":
        """`stretches` are those of a `SourceSurvey`."""
        names, owners = source_names(files), [file.source_name for file in files]
        first_stretches = stretches[:, 1].searchsorted([owners.index(name) for name in names])
        return cls(names, np.append(stretches[:, 0], np.iinfo(np.int64).max)[first_stretches])

    def numbers(self, rows: Array) -> Array:
        return np.asarray(self.starts.searchsorted(rows, "right") - 1)

    def count(self, start: int, table: Array, codes: Array, width: int, kept_rows: Array) -> dict[str, Any]:
        """Count the rows from `start` on by source and code. Duplicates have the last of `width` codes."""
        sources, count = self.numbers(start + np.arange(len(codes))), len(self.names)

        def tabled(cells: Array, columns: int, weights: Array | None = None) -> Any:
            return np.bincount(cells, weights, count * columns).astype(int).reshape(count, columns).tolist()

        cells, repeated = (
            sources * width + codes,
            sources[codes == width - 1] * count + self.numbers(kept_rows),
        )
        repeated = repeated[kept_rows >= 0]  # the others repeat `dedup_against`
        return {
            "documents": tabled(cells, width),
            "sizes": tabled(cells, width, table["size"]),
            "kept_sizes": tabled(cells, width, table["kept_size"]),
            "repeats": tabled(repeated, count),
        }

    def stats(self, totals: Mapping[str, Any], order: Sequence[int]) -> dict[str, Any]:
        """Turn the sums of `count` into the manifest's record. `order` has the codes of the funnel's entries."""
        return {
            name: {
                "read": sum(documents),
                "source_text_bytes": sum(sizes),
                "documents": documents[0],
                "text_bytes": kept_sizes[0],
                "funnel": [{"documents": documents[code], "bytes": sizes[code]} for code in order],
                "repeats": dict(zip(self.names, repeats, strict=True)),
            }
            for name, documents, sizes, kept_sizes, repeats in zip(
                self.names,
                *(totals[each] for each in ("documents", "sizes", "kept_sizes", "repeats")),
                strict=True,
            )
        }
