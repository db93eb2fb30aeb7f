"""Renders a job's report as one self-contained HTML page: no scripts, no network requests, all text escaped."""

import functools
import itertools
import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.core.quantities import show_count, show_size
from prep.core.secrets import redact
from prep.core.sections import Bars, Figures, Scatter, Section, Table
from prep.core.untrusted import printable
from prep.engine.manifest import Manifest
from prep.tracking import entries

if TYPE_CHECKING:
    import jinja2

LIST_LIMIT = 50
"""The most files and inputs shown. The manifest lists them all."""
ROW_LIMIT = 1000
VALUE_LIMIT = 500
_GALLERY = 3
"""This many charts in a row, or more, are drawn small, side by side."""

# Control characters except tab and newline, marks that reorder text, and lone surrogates.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")
_FORMATTED_NUMBER = re.compile(r"-?\d[\d,.]*(e[-+]\d+)?(%| [kMGT]?B)?")
_CHARACTER_WIDTH = 7
_LONGEST_LABEL = 26
_MOST_ROWS = 64


@dataclass(frozen=True)
class Report:
    title: str
    figures: Figures
    sections: Sequence[Section]
    manifests: Sequence[Manifest]


def render(report: Report) -> str:
    manifests = report.manifests
    return _template().render(
        report=report,
        groups=_groups(report.sections),
        artifacts=entries.named(manifests),
        settings=_settings(manifests),
        inputs=entries.inputs_of(manifests),
        versions={name: version for manifest in manifests for name, version in manifest.versions.items()},
    )


def _groups(sections: Sequence[Section]) -> list[tuple[bool, list[Section]]]:
    """Group consecutive sections, and tell for each group whether it is a gallery of small charts."""
    runs = [list(run) for _, run in itertools.groupby(sections, lambda each: isinstance(each, Bars))]
    return [(isinstance(run[0], Bars) and len(run) >= _GALLERY, run) for run in runs]


def _format_time(created: str) -> str:
    try:
        return f"{datetime.fromisoformat(created).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    except ValueError:
        return created


def _settings(manifests: Sequence[Manifest]) -> dict[str, list[str]]:
    """Map each key to its values. It has several if the artifacts differ."""
    values: dict[str, list[str]] = {}
    for manifest in manifests:
        for key, value in entries.leaves(entries.plain(manifest.settings)):
            text = entries.cut(entries.as_text(value), VALUE_LIMIT)
            if text not in values.setdefault(key, []):
                values[key].append(text)
    return values


def _safe_text(value: Any) -> Any:
    """Redact secrets and escape invisible characters. Jinja applies this to every value that it prints."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    return _INVISIBLE.sub(lambda match: printable(match[0]), redact(value).replace("\r\n", "\n"))


def _cell(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return printable(redact(str(value)))
    number: Any = value
    if isinstance(value, numbers.Integral) or (math.isfinite(number) and 1000 <= abs(number) < 1e15):
        return f"{round(number):,}"
    return f"{number:.4g}"


def _numeric_columns(table: Table) -> set[int]:
    """Return the indexes of the columns that hold only blanks and numbers, formatted or not."""
    cells = [(column, cell) for row in table.rows[:ROW_LIMIT] for column, cell in enumerate(row)]
    filled = [(column, cell) for column, cell in cells if cell not in (None, "", "-")]
    textual = {at for at, cell in filled if isinstance(cell, str) and not _FORMATTED_NUMBER.fullmatch(cell)}
    return {column for column, _ in filled} - textual


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        finalize=_safe_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": _cell,
        "size": show_size,
        "moment": _format_time,
        "numeric_columns": _numeric_columns,
        "as_rows": _as_rows,
        "laid_out": _laid_out,
        "plotted": _plotted,
    }
    environment.globals |= {"LIST_LIMIT": LIST_LIMIT, "ROW_LIMIT": ROW_LIMIT, "WIDE": _WIDE, "SMALL": _SMALL}
    return environment.from_string(Path(__file__).with_name("report.html.j2").read_text("utf-8"))


@dataclass(frozen=True)
class _ChartFrame:
    """The picture's size, and the edges of the plot inside it."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


_WIDE = _ChartFrame(880, 250, 76, 852, 12, 200)
_SMALL = _ChartFrame(400, 170, 64, 380, 10, 122)


def _as_rows(section: Bars) -> list[tuple[str, float, float]]:
    """Return each label, value and percentage of the largest, or nothing if the labels fit on an axis."""
    pairs = list(zip(map(str, section.labels), section.values, strict=False))
    has_names = any(len(label) > 10 and any(map(str.isalpha, label)) for label, _ in pairs)
    if not has_names or len(pairs) > _MOST_ROWS or not all(0 <= value < math.inf for _, value in pairs):
        return []
    largest = max(value for _, value in pairs) or 1
    return [(label, value, round(100 * value / largest, 2)) for label, value in pairs]


def _laid_out(section: Bars, frame: _ChartFrame) -> dict[str, Any]:
    """Compute the bars and ticks of a chart, which the template draws as SVG."""
    pairs = list(zip(section.labels, section.values, strict=False))
    finite = [value for _, value in pairs if math.isfinite(value)]
    ticks = _round_ticks(min([0, *finite]), max([0, *finite]), all(v == int(v) for v in finite))

    def y_of(value: float) -> float:
        fraction = (value - ticks[0]) / (ticks[-1] - ticks[0])
        return round(frame.bottom - (frame.bottom - frame.top) * fraction, 2)

    slot = (frame.right - frame.left) / max(len(pairs), 1)
    width = min(slot * 0.8, 72) if slot > 4 else slot
    bars = []
    for index, (label, value) in enumerate(pairs):
        if math.isfinite(value) and value:
            # A rare value stays visible beside a common one.
            height = max(round(abs(y_of(value) - y_of(0)), 2), 1)
            top = round(y_of(0) - height if value > 0 else y_of(0), 2)
            left = round(frame.left + slot * (index + 0.5) - width / 2, 2)
            bars.append((left, top, round(width, 2), height, label, value))

    labels = [_short(printable(redact(str(label)))) for label, _ in pairs]
    every = math.ceil((max(map(len, labels), default=0) * _CHARACTER_WIDTH + 12) / slot)
    x_ticks = [(round(frame.left + slot * (i + 0.5), 2), labels[i]) for i in range(0, len(labels), every)]
    # A label that would cross the picture's edge is left out, not clipped.
    x_ticks = [
        (x, text) for x, text in x_ticks if len(text) * _CHARACTER_WIDTH / 2 <= min(x, frame.width - x)
    ]
    y_ticks = [(y_of(tick), "-" * (tick < 0) + show_count(abs(tick))) for tick in ticks]
    return {"bars": bars, "x_ticks": x_ticks, "y_ticks": y_ticks, "zero": y_of(0)}


_PLOT = _ChartFrame(880, 400, 76, 852, 16, 350)
_LINE_HEIGHT = 14


def _plotted(section: Scatter) -> dict[str, Any]:
    """Compute the marks and ticks of a scatter plot. A label moves up until it covers no other."""
    frame, points = _PLOT, sorted(section.points, key=lambda point: point.y)
    xs = _round_ticks(0, max((point.x for point in points), default=0), False)
    ys = _round_ticks(0, max((point.high for point in points), default=0), False)

    def x_of(value: float) -> float:
        return round(frame.left + (frame.right - frame.left) * value / xs[-1], 2)

    def y_of(value: float) -> float:
        return round(frame.bottom - (frame.bottom - frame.top) * value / ys[-1], 2)

    marks: list[dict[str, Any]] = []
    for point in points:
        x, y, label = x_of(point.x), y_of(point.y), _short(printable(redact(point.label)))
        width, line = len(label) * _CHARACTER_WIDTH, y - 4
        left = x + 8 if x + 8 + width <= frame.width else x - 8 - width
        for other in sorted(marks, key=lambda mark: -mark["line"]):
            if abs(other["line"] - line) < _LINE_HEIGHT and -other["width"] < other["left"] - left < width:
                line = other["line"] - _LINE_HEIGHT
        place = {"label": label, "left": left, "line": line, "width": width}
        marks.append({"x": x, "y": y, "low": y_of(point.low), "high": y_of(point.high)} | place)
    x_ticks, y_ticks = (
        [(at(tick), f"{tick:,g}") for tick in ticks] for at, ticks in ((x_of, xs), (y_of, ys))
    )
    return {"frame": frame, "marks": marks, "x_ticks": x_ticks, "y_ticks": y_ticks, "zero": y_of(0)}


def _round_ticks(low: float, high: float, whole: bool) -> list[float]:
    """Return ticks that span the range, in steps of 1, 2 or 5 times a power of ten."""
    if high - low < 1e-300:
        return [0, 1]
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(next(power * m for m in (1, 2, 5, 10, 20) if power * m >= rough), whole)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _short(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
