"""The figures of `evaluate`, with their confidence intervals, and how they are shown."""

import math
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prep.core.headlines import Headline
from prep.core.quantities import count_of, show_size
from prep.core.sections import Figures, Point, Scatter, Section, Table
from prep.core.untrusted import printable
from prep.engine.manifest import Manifest
from prep.text.report import source_figures

EVALUATION = "evaluation.json"
_FEW_TOKENS = 4096

Row = Mapping[str, Any]


class SampleScore(NamedTuple):
    """Sums over the predicted tokens of one sample."""

    tokens: int
    loss: float
    reference_loss: float
    kl: float
    same_top_token: float


def summarised(scores: Sequence[SampleScore]) -> dict[str, Any]:
    """Return an input's figures, and for each its 95% interval, which one sample cannot give."""
    shapes: dict[str, tuple[str, Callable[[float], float]]] = {
        "perplexity": ("loss", lambda loss: math.exp(min(loss, 700))),
        "kl": ("kl", lambda kl: max(kl, 0.0)),
        "same_top_token": ("same_top_token", lambda share: min(max(share, 0.0), 1.0)),
    }
    figures, intervals = {}, {}
    for name, (field, shape) in shapes.items():
        mean, margin = mean_and_margin(
            [getattr(each, field) for each in scores], [each.tokens for each in scores]
        )
        figures[name] = shape(mean)
        intervals[f"{name}_interval"] = (
            None if margin is None else [shape(mean - margin), shape(mean + margin)]
        )
    return figures | intervals


def mean_and_margin(sums: Sequence[float], tokens: Sequence[int]) -> tuple[float, float | None]:
    """Return the mean per token, and half its interval. Samples are independent, and a sample's tokens are not."""
    count, total = len(sums), sum(tokens)
    mean = math.fsum(sums) / total
    if count < 2:
        return mean, None
    squares = math.fsum((own - mean * size) ** 2 for own, size in zip(sums, tokens, strict=True))
    return mean, _student(count - 1) * math.sqrt(squares * count / (count - 1)) / total


def _student(freedom: int) -> float:
    """Return the 97.5% quantile of Student's t, within 0.2%."""
    series = sum(
        term / freedom**power for power, term in enumerate((1.95996, 2.3723, 2.8225, 2.5558, 1.5895))
    )
    return {1: 12.706, 2: 4.303}.get(freedom, series)


def above(limit: float | None, manifest: Manifest) -> str | None:
    """Name the inputs whose KL divergence is above `max_kl`, if there are any."""
    worse = [row for row in manifest.stats["inputs"] if limit is not None and row["kl"] > limit]
    listed = ", ".join(f"{printable(row['input'])} ({row['kl']:.4g})" for row in worse)
    return f"The KL divergence is above max_kl={limit:g} for {listed}." if worse else None


def _names(rows: Sequence[Row]) -> list[str]:
    """Name each input by the last part of its path, if that tells them apart."""
    short = [posixpath.basename(row["input"].rstrip("/")) for row in rows]
    return short if len(set(short)) == len(rows) else [row["input"] for row in rows]


def _with_margin(row: Row, name: str, style: str) -> str:
    interval = row[f"{name}_interval"]
    return f"{row[name]:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def table(manifest: Manifest) -> Table:
    rows, styles = manifest.stats["inputs"], {"perplexity": ".2f", "kl": ".4f", "same_top_token": ".1%"}
    cells = [
        [name, show_size(row["bytes"]), *(_with_margin(row, *each) for each in styles.items())]
        for name, row in zip(_names(rows), rows, strict=True)
    ]
    note = (
        "Means over all predicted tokens, with 95% confidence intervals. KL is from the reference, in nats."
    )
    return Table("Quality", ["input", "size", "perplexity", "KL", "same top token"], cells, note)


def figures(manifest: Manifest) -> Figures:
    stats, rows = manifest.stats, manifest.stats["inputs"]
    found = {
        "reference": f"{printable(stats['reference'])}, perplexity {stats['reference_perplexity']:.2f}",
        "scored": f"{stats['tokens']:,} tokens of {count_of(stats['samples'], 'sample')}",
        "largest KL": f"{max(row['kl'] for row in rows):.4f}",
    }
    names = zip(_names(rows), rows, strict=True)
    if rounded := [name for name, row in names if row["quantised_activations"]]:
        found["activations"] = f"quantised for {printable(', '.join(rounded))}"
    return found | source_figures(stats)


def headlines(manifest: Manifest) -> Iterator[Headline]:
    """Give an input's figures. Of several inputs, give the worst of each figure, and every KL."""
    rows = manifest.stats["inputs"]
    which = "worst " * (len(rows) > 1)
    yield Headline(f"{which}KL", max(row["kl"] for row in rows), "nats")
    yield Headline(f"{which}perplexity", max(row["perplexity"] for row in rows))
    yield Headline(f"{which}same top token", min(row["same_top_token"] for row in rows), "%")
    if len(rows) > 1:
        yield from (
            Headline(name, row["kl"], "nats", "KL") for name, row in zip(_names(rows), rows, strict=True)
        )


def sections(manifest: Manifest) -> list[Section]:
    rows = manifest.stats["inputs"]
    points = [
        Point(name, row["bytes"] / 1e6, row["kl"], *(row["kl_interval"] or [row["kl"]] * 2))
        for name, row in zip(_names(rows), rows, strict=True)
    ]
    note = "Lower and further left is better. A line is a 95% confidence interval."
    return [table(manifest), Scatter("Quality against size", points, "size in MB", "KL divergence", note)]


def warnings(manifest: Manifest) -> Iterator[str]:
    stats, asked = manifest.stats, manifest.settings["max_samples"]
    if stats["tokens"] < _FEW_TOKENS:
        more = "max_samples and max_length" if stats["samples"] == asked else "more rows of text"
        yield f"The figures rest on {stats['tokens']:,} tokens. For narrower intervals, use {more}."
