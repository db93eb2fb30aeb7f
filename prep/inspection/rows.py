"""The formats of rows that only a manifest identifies: shards for fine-tuning, and kept and removed text.

Their tasks bring them along, so this module loads no heavy library.
"""

import zlib
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from prep.chat import report
from prep.core.errors import one_line
from prep.inspection.format import Description, Format, FoundFile, reading_manifest

if TYPE_CHECKING:
    from prep.chat.layouts import RowBatch


def _describe_masked(file: FoundFile) -> Description:
    """Return the first samples with their masks, and the histograms."""
    assert file.manifest
    samples, histograms = report.first_samples(file.manifest), report.distributions(file.manifest)
    return {
        "masked_samples": [{"caption": each.caption, "spans": each.spans} for each in samples],
        "distributions": [
            {
                "title": bars.title,
                "of": bars.y_label,
                "counts": dict(zip(bars.labels, bars.values, strict=True)),
            }
            for bars in histograms
        ],
    }


def _check_masked(file: FoundFile) -> list[str]:
    """Read a shard as its trainer would, and check every sample and the recorded counts."""
    import pyarrow as pa

    from prep.chat.layouts import FORMATS

    if not (file.manifest and (recorded := file.info)):  # a file that is read with its shard
        return []
    with reading_manifest(file.manifest):
        settings, vocab_size = file.manifest.settings, file.manifest.stats["vocabulary"]["vocab_size"]
        read, max_length = FORMATS[settings["trainer"]].read, settings["max_length"]
        counts, faults = Counter[str](), dict[str, None]()
        try:
            for batch in read(file.path, vocab_size):
                faults |= dict.fromkeys(_sample_faults(batch, vocab_size, max_length))
                counts.update(samples=len(batch.lengths), rows=len(batch.row_samples))
                counts.update(tokens=len(batch.ids), trained_tokens=int(batch.mask.sum()))
        except (
            pa.ArrowException,
            ValueError,
            KeyError,
            AttributeError,
            OSError,
            EOFError,
            zlib.error,
        ) as error:
            return [*faults, f"its trainer cannot use it: {error}"]
        wrong = (name for name, count in recorded.items() if counts[name] != count)
        return [*faults, *(f"it has {counts[n]:,} {n.replace('_', ' ')}, not {recorded[n]:,}" for n in wrong)]


def _sample_faults(batch: "RowBatch", vocab_size: int, max_length: int) -> Iterator[str]:
    import numpy as np

    if (batch.lengths <= 0).any():
        raise ValueError("a sample has no tokens")
    starts = batch.sample_offsets()[:-1]
    if ((batch.ids < 0) | (batch.ids >= vocab_size)).any():
        yield "it has ids outside the vocabulary"
    if (np.diff(batch.row_offsets()) > max_length).any():
        yield f"a row is longer than max_length={max_length}"
    if not np.logical_or.reduceat(batch.mask, starts).all():
        yield "a sample has no trained token"
    if batch.mask[starts].any():
        yield "the loss crosses from one sample into the next"


def _check_filtered(file: FoundFile) -> list[str]:
    """Read every page of a file, and compare its rows with the manifest."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    manifest, entry, rows, last, faults = file.manifest, file.entry, 0, -1, dict[str, None]()
    if not (manifest and entry and entry.info) or "index" in entry.info:  # its hash is all there is to check
        return []
    with reading_manifest(manifest):
        recorded, read = entry.info["rows"], manifest.stats["rows"]["read"]
        try:
            with file.path.open("rb") as handle:
                parquet = pq.ParquetFile(handle, page_checksum_verification=True, pre_buffer=False)
                for batch in parquet.iter_batches(1024, use_threads=False):
                    batch.validate(full=True)
                    rows += len(batch)
                    if entry.path.startswith("removed/") and len(batch):
                        faults |= dict.fromkeys(_record_faults(batch, last, read))
                        last = batch["row"][-1].as_py()
        except (pa.ArrowException, OSError, KeyError, TypeError) as error:
            return [*faults, f"it cannot be read as parquet: {one_line(error)}"]
        if rows != recorded:
            faults[f"it has {rows:,} rows, not {recorded:,}"] = None
        if (
            entry == manifest.files[-1]
            and (total := sum((e.info or {}).get("rows", 0) for e in manifest.files)) != read
        ):
            faults[f"the kept and removed files have {total:,} rows, but {read:,} were read"] = None
    return list(faults)


def _record_faults(batch: Any, last: int, read: int) -> Iterator[str]:
    import numpy as np

    rows, kept = batch["row"].to_numpy(), batch["kept_row"].fill_null(-1).to_numpy()
    if (np.diff(rows, prepend=last, append=read) <= 0).any():
        yield "its rows are not rows of the source in their order"
    if batch["reason"].null_count:
        yield "a row has no reason"
    if (kept >= rows).any() or np.isin(kept, rows).any():
        yield "a duplicate does not name an earlier row that is kept"


MASKED_SAMPLES = Format(
    "masked samples", lambda file: True, _check_masked, lambda file: None, describe_artifact=_describe_masked
)
FILTERED_TEXT = Format("filtered text", lambda file: True, _check_filtered)
