"""The summary figures and report sections of the gguf_extract task."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from prep.core.headlines import Headline
from prep.core.quantities import show_size
from prep.core.sections import Bars, Figures, Section, Table
from prep.core.untrusted import some
from prep.engine.manifest import Manifest

_HISTOGRAMS = 48


def headlines(manifest: Manifest) -> Iterator[Headline]:
    yield Headline("tensors", len(manifest.files))
    yield Headline("size", manifest.bytes, "bytes")
    yield Headline("non-finite values", manifest.stats["non_finite"])


def figures(manifest: Manifest) -> Figures:
    types = Counter(info["type"] for info in _tensors(manifest))
    scaled = [info["tensor"] for info in _tensors(manifest) if "scale" in info]
    return {
        "tensors": f"{len(manifest.files):,} in {show_size(manifest.bytes)}",
        "types": ", ".join(f"{count:,} {name}" for name, count in types.most_common()),
        "non-finite values": f"{manifest.stats['non_finite']:,}",
    } | ({"multiplied by their .scale": some(scaled)} if scaled else {})


def warnings(manifest: Manifest) -> Iterator[str]:
    tensors = _tensors(manifest)
    if names := [info["tensor"] for info in tensors if info["non_finite"]]:
        yield f"There are NaN or infinite values in {some(names)}. The GGUF file may be damaged."
    if names := [info["tensor"] for info in tensors if info["type"] == "F64"]:
        yield f"float32 cannot hold every value of {some(names)}, so they are rounded."


def table(manifest: Manifest) -> Table:
    def row(info: dict[str, Any]) -> list[str | int]:
        shape = "×".join(map(str, info["shape"])) or "scalar"
        moments = [
            "-" if info[name] is None else f"{info[name]:.6g}" for name in ("mean", "std", "min", "max")
        ]
        return [
            info["tensor"],
            shape,
            info["type"],
            show_size(4 * info["values"]),
            *moments,
            info["non_finite"],
        ]

    columns = ["tensor", "shape", "type", "size", "mean", "std", "min", "max", "non-finite"]
    return Table(
        "Tensors", columns, list(map(row, _tensors(manifest))), "The figures are over the finite values."
    )


def sections(manifest: Manifest) -> list[Section]:
    plotted = [info for info in _tensors(manifest) if info["histogram"]]
    listed = table(manifest)
    if len(plotted) > _HISTOGRAMS:
        rest = f"The first {_HISTOGRAMS} histograms follow; the manifest has all {len(plotted):,}."
        listed = replace(listed, note=f"{listed.note} {rest}")
    return [listed, *map(_histogram, plotted[:_HISTOGRAMS])]


def _tensors(manifest: Manifest) -> list[dict[str, Any]]:
    return [entry.info for entry in manifest.files if entry.info]


def _histogram(info: dict[str, Any]) -> Bars:
    counts = info["histogram"]
    width = (info["max"] - info["min"]) / len(counts)
    labels = [f"{info['min'] + (number + 0.5) * width:.3g}" for number in range(len(counts))]
    return Bars(info["tensor"], labels, counts, "value", "count", f"Of {sum(counts):,} evenly spaced values.")
