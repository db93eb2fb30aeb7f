"""Describes and checks the files that task=sft wrote."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.chat import report
from prep.core.names import printable
from prep.core.sections import Table
from prep.engine.manifest import Manifest
from prep.inspection.scan import Content

if TYPE_CHECKING:
    from prep.chat.layouts import RowBatch

_BAR = 30


def describe(manifest: Manifest) -> dict[str, Any]:
    """Return the first samples with their masks, and the histograms."""
    return {
        "masked_samples": [
            {"caption": each.caption, "spans": each.spans} for each in report.first_samples(manifest)
        ],
        "distributions": [
            {
                "title": bars.title,
                "of": bars.y_label,
                "counts": dict(zip(bars.labels, bars.values, strict=True)),
            }
            for bars in report.distributions(manifest)
        ],
    }


def format_description(data: Mapping[str, Any]) -> Iterator[str | Table]:
    """Yield the lines and tables for what `describe` returned. Brackets, unlike colours, survive a pipe."""
    for each in data["distributions"]:
        most = max(each["counts"].values())
        rows = [[label, count, "█" * -(-_BAR * count // most)] for label, count in each["counts"].items()]
        yield ""
        yield Table("", [each["title"].lower(), each["of"], ""], rows)
    yield "\nfirst samples: what stands between ⟦ and ⟧ is trained on"
    for sample in data["masked_samples"]:
        text = "".join(f"⟦{text}⟧" if trained else text for text, trained in sample["spans"])
        yield f"\n  {printable(sample['caption'])}"
        yield from (f"  │ {printable(line)}" for line in text.split("\n"))


def content(path: Path, manifest: Manifest, recorded: Mapping[str, int]) -> Content:
    """Read a shard as its trainer would, and check every sample and the recorded counts."""
    import pyarrow as pa

    from prep.chat.layouts import FORMATS

    vocab_size, max_length = manifest.stats["vocabulary"]["vocab_size"], manifest.settings["max_length"]
    read, counts, faults = FORMATS[manifest.settings["trainer"]].read, Counter[str](), dict[str, None]()
    try:
        for block in read(path, vocab_size):
            faults |= dict.fromkeys(_block_faults(block, vocab_size, max_length))
            counts.update(samples=len(block.lengths), rows=len(block.row_samples))
            counts.update(tokens=len(block.ids), trained_tokens=int(block.mask.sum()))
    except (pa.ArrowException, ValueError, KeyError, AttributeError, OSError, EOFError, zlib.error) as error:
        return Content(faults=[*faults, f"its trainer cannot use it: {error}"])
    wrong = (name for name, count in recorded.items() if counts[name] != count)
    miscounts = [
        f"it has {counts[name]:,} {name.replace('_', ' ')}, not {recorded[name]:,}" for name in wrong
    ]
    return Content(faults=[*faults, *miscounts])


def _block_faults(block: "RowBatch", vocab_size: int, max_length: int) -> Iterator[str]:
    import numpy as np

    if (block.lengths <= 0).any():
        raise ValueError("a sample has no tokens")
    starts = block.sample_offsets()[:-1]
    if ((block.ids < 0) | (block.ids >= vocab_size)).any():
        yield "it has ids outside the vocabulary"
    if (np.diff(block.row_offsets()) > max_length).any():
        yield f"a row is longer than max_length={max_length}"
    if not np.logical_or.reduceat(block.mask, starts).all():
        yield "a sample has no trained token"
    if block.mask[starts].any():
        yield "the loss crosses from one sample into the next"
