"""The sections that only sweeps and pipelines show, and the geometry of every chart. The template draws them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from prep.core.quantities import show_count
from prep.core.secrets import redact
from prep.core.sections import Bars, Scatter
from prep.core.untrusted import printable

_CHARACTER_WIDTH = 7
_LONGEST_LABEL = 26
_MOST_ROWS = 64
COLOURS, DASHES = 8, 4
"""How many of each the template has."""


@dataclass(frozen=True)
class GridColumn:
    heading: str
    cells: Sequence[str]
    step: str = ""
    """Stands above the headings of a step's columns."""
    is_number: bool = False
    bars: Sequence[float] = ()
    """The length of each cell's bar, from 0 to 1."""


@dataclass(frozen=True)
class ChartGrid:
    """A table with one row for each arm of a sweep."""

    title: str
    columns: Sequence[GridColumn]
    note: str = ""


class Curve(NamedTuple):
    points: Sequence[tuple[str, float, str]]
    """Each has a swept value, the figure there, and its tooltip."""
    colour: int = 0
    dash: int = 0


@dataclass(frozen=True)
class Curves:
    """Plots of several figures against one swept key, with one legend."""

    title: str
    key: str
    values: Mapping[str, float | None]
    """The key's values in order, as typed and as numbers."""
    plots: Sequence[tuple[str, str, Sequence[Curve]]]
    """The name, the unit and the curves of each figure."""
    coloured: Mapping[str, Sequence[str]]
    """The key that the colours stand for, if any, with its values."""
    dashed: Mapping[str, Sequence[str]]
    note: str = ""


@dataclass(frozen=True)
class FlowBox:
    title: str
    lines: Sequence[str]
    kind: str
    """`input`, `step` or `failed`."""
    reads: Sequence[int] = ()
    """Earlier boxes, by their place."""
    needs: Sequence[int] = ()


@dataclass(frozen=True)
class Flow:
    title: str
    boxes: Sequence[FlowBox]
    note: str = ""


@dataclass(frozen=True)
class _ChartFrame:
    """The picture's size, and the edges of the plot inside it."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


WIDE = _ChartFrame(880, 250, 76, 852, 12, 200)
SMALL = _ChartFrame(400, 170, 64, 380, 10, 122)
TALL = _ChartFrame(400, 240, 64, 390, 10, 192)


def as_rows(section: Bars) -> list[tuple[str, float, float]]:
    """Return each label, value and percentage of the largest, or nothing if the labels fit on an axis."""
    pairs = list(zip(map(str, section.labels), section.values, strict=False))
    has_names = any(len(label) > 10 and any(map(str.isalpha, label)) for label, _ in pairs)
    if not has_names or len(pairs) > _MOST_ROWS or not all(0 <= value < math.inf for _, value in pairs):
        return []
    largest = max(value for _, value in pairs) or 1
    return [(label, value, round(100 * value / largest, 2)) for label, value in pairs]


def laid_out(section: Bars, frame: _ChartFrame) -> dict[str, Any]:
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

    labels = [_short(str(label)) for label, _ in pairs]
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


def plotted(section: Scatter) -> dict[str, Any]:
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
        x, y, label = x_of(point.x), y_of(point.y), _short(point.label)
        width, line = len(label) * _CHARACTER_WIDTH, y - 4
        covers = any(
            0 < x_of(p.x) - x < width + 8 and y_of(p.high) - 8 < y < y_of(p.low) + 16 for p in points
        )
        left = (
            x - 8 - width if x + 8 + width > frame.width or (covers and x - 8 - width > frame.left) else x + 8
        )
        for other in sorted(marks, key=lambda mark: -mark["line"]):
            if abs(other["line"] - line) < _LINE_HEIGHT and -other["width"] < other["left"] - left < width:
                line = other["line"] - _LINE_HEIGHT
        place = {"label": label, "left": left, "line": line, "width": width}
        marks.append({"x": x, "y": y, "low": y_of(point.low), "high": y_of(point.high)} | place)
    x_ticks, y_ticks = (
        [(at(tick), f"{tick:,g}") for tick in ticks] for at, ticks in ((x_of, xs), (y_of, ys))
    )
    return {"frame": frame, "marks": marks, "x_ticks": x_ticks, "y_ticks": y_ticks, "zero": y_of(0)}


def traced(curves: Sequence[Curve], values: Mapping[str, float | None], unit: str) -> dict[str, Any]:
    """Compute the lines and ticks of one plot. Its y axis spans the figures, which may differ by little."""
    frame, figures = TALL, [y for curve in curves for _, y, _ in curve.points]
    ticks = _round_ticks(min(figures), max(figures), all(isinstance(y, int) for y in figures))
    left, width = frame.left + 14, frame.right - frame.left - 28
    xs = {value: round(left + width * at, 2) for value, at in zip(values, _spread(values), strict=True)}

    def y_of(value: float) -> float:
        return round(
            frame.bottom - (frame.bottom - frame.top) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 2
        )

    x_ticks, end = [], 0.0
    for value, x in xs.items():
        if x - (half := len(label := _short(value, 10)) * _CHARACTER_WIDTH / 2) >= end:
            x_ticks.append((x, label))
            end = x + half + 6
    power = min(max(int(math.log10(max(map(abs, ticks)))) // 3, 0), 4)
    suffix = f" {' kMGT'[power].strip()}B" if unit == "bytes" else " kMBT"[power].strip()
    scale, suffix = (0.01, "%") if unit == "%" else (1000**power, suffix)
    return {
        "lines": [(each, [(xs[x], y_of(y), tip) for x, y, tip in each.points]) for each in curves],
        "x_ticks": x_ticks,
        "y_ticks": [(y_of(tick), f"{tick / scale:.12g}{suffix}" if tick else "0") for tick in ticks],
        "zero": frame.bottom,
    }


def _spread(values: Mapping[str, float | None]) -> list[float]:
    """Place ascending values between 0 and 1, on the linear or the log scale that crowds them less."""
    numbers = [each for each in values.values() if each is not None]
    scales: list[Sequence[float]] = [range(len(values))]
    if len(set(numbers)) == len(values):
        scales = [numbers, *([[math.log(each) for each in numbers]] if numbers[0] > 0 else [])]
    spread = ([(each - scale[0]) / (scale[-1] - scale[0]) for each in scale] for scale in scales)
    return max(spread, key=lambda places: min(b - a for a, b in itertools.pairwise(places)))


_BOX_WIDTH, _BOX_GAP, _BOX_LINE = 196, 44, 17


def layered(flow: Flow) -> dict[str, Any]:
    """Place boxes in columns from left to right. An arrow gets a slot of its own in each column that it crosses."""
    boxes, depths = flow.boxes, list[int]()
    for box in boxes:
        depths.append(max((depths[at] + 1 for at in (*box.reads, *box.needs)), default=0))
    arrows = [(at, to) for to, box in enumerate(boxes) for at in (*box.reads, *box.needs)]
    for at in {at for at, _ in arrows if boxes[at].kind == "input"}:  # next to its first reader
        depths[at] = min(depths[to] for source, to in arrows if source == at) - 1
    # A slot is a column, with a box or with the box that a crossing arrow comes from.
    routes = [[*((d, at) for d in range(depths[at], depths[to])), (depths[to], to)] for at, to in arrows]
    before = defaultdict[tuple[int, int], list[tuple[int, int]]](
        list, {(d, at): [] for at, d in enumerate(depths)}
    )
    for earlier, later in (pair for route in routes for pair in itertools.pairwise(route)):
        before[later].append(earlier)
    heights = {(d, at): 34 + _BOX_LINE * len(boxes[at].lines) if d == depths[at] else 0 for d, at in before}
    ys: dict[tuple[int, int], float] = {}
    for depth in range(max(depths) + 1):
        column = [slot for slot in before if slot[0] == depth]
        column.sort(
            key=lambda s: sum(ys[each] for each in before[s]) / len(before[s]) if before[s] else math.inf
        )
        y = -sum(heights[slot] + 16 for slot in column) / 2
        for slot in column:
            ys[slot], y = y + 8 + heights[slot] / 2, y + heights[slot] + 16
    top, pitch = min(ys[slot] - heights[slot] / 2 for slot in ys) - 2, _BOX_WIDTH + _BOX_GAP

    def path(route: Sequence[tuple[int, int]]) -> str:
        words = [f"M{2 + route[0][0] * pitch + _BOX_WIDTH} {ys[route[0]] - top}"]
        for earlier, later in itertools.pairwise(route):
            x, y0, y1 = 2 + later[0] * pitch, ys[earlier] - top, ys[later] - top
            words.append(f"H{x - _BOX_GAP} C{x - 22} {y0} {x - 30} {y1} {x - 8} {y1}")
        return " ".join(words)

    return {
        "width": max(depths) * pitch + _BOX_WIDTH + 4,
        "height": max(ys[slot] + heights[slot] / 2 for slot in ys) - top + 2,
        "arrows": [
            (path(route), at in boxes[to].needs) for route, (at, to) in zip(routes, arrows, strict=True)
        ],
        "boxes": [
            {"x": 2 + d * pitch, "y": ys[d, at] - top - heights[d, at] / 2, "height": heights[d, at]}
            | {"width": _BOX_WIDTH, "box": box, "title": _short(box.title, 22)}
            | {"lines": [_short(line, 26) for line in box.lines]}
            for at, (d, box) in enumerate(zip(depths, boxes, strict=True))
        ],
    }


def _round_ticks(low: float, high: float, whole: bool) -> list[float]:
    """Return ticks that span the range, in steps of 1, 2 or 5 times a power of ten."""
    if high - low < 1e-300:
        return [0, 1]
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(next(power * m for m in (1, 2, 5, 10, 20) if power * m >= rough), whole)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _short(label: str, limit: int = _LONGEST_LABEL) -> str:
    label, half = printable(redact(label)), limit // 2
    return label if len(label) <= limit else f"{label[: half - 1]}…{label[-half:]}"
